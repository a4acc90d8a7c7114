site_name: linjax
site_description: Linear classifiers for JAX

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Guide:
      - choosing.md
      - fitting.md
      - training.md
      - paths.md
      - cross-validation.md
      - embedding.md
      - data-frames.md
      - sparse.md
      - large-data.md
      - cluster.md
  - Models:
      - core-models.md
      - glm.md
      - own-loss.md
      - generative.md
      - multiclass.md
      - bases.md
      - correspondence.md
  - Tools:
      - inference.md
      - posterior.md
      - analysis.md
      - plots.md
      - saving.md
      - scikit-learn.md
  - Reference:
      - api.md
      - benchmarks.md
      - development.md
      - minimiser.md
