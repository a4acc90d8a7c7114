"""Fit one model from two processes, each of which keeps only its own rows.

Run with no arguments, this script starts two copies of itself, joined on loopback.
"""

import socket
import subprocess
import sys

import jax
import numpy as np
from sklearn.datasets import load_digits

import linjax as lj

PROCESSES, ROWS = 2, 1400


def work(address, number):
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address,
        PROCESSES,
        number,
        coordinator_bind_address=address,  # By default it would listen on every interface.
        cluster_detection_method="deactivate",
    )
    X, y = load_digits(return_X_y=True)
    X = np.float32(X / 16)
    held_out = X[ROWS:], y[ROWS:]
    # Sorted by digit, so that neither process could learn all ten on its own.
    own = np.split(np.argsort(y[:ROWS]), PROCESSES)[number]
    X, y = X[own], y[own]

    by_row = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))
    everyone = [jax.make_array_from_process_local_data(by_row, part) for part in (X, y)]

    model = lj.FisherDiscriminant(64, 10)
    together, alone = (
        np.mean(lj.solve(model, *data, l2=1e-3).model.predict(held_out[0]) == held_out[1])
        for data in (everyone, (X, y))
    )
    print(
        f"Process {number} holds the digits {y.min()} to {y.max()}. Held-out accuracy: "
        f"{alone:.1%} alone, {together:.1%} together."
    )


def launch():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = ([sys.executable, __file__, address, str(number)] for number in range(PROCESSES))
    workers = [subprocess.Popen(command) for command in commands]
    try:
        failed = any(worker.wait(timeout=300) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    if failed:
        sys.exit("A process failed.")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        launch()
    else:
        work(sys.argv[1], int(sys.argv[2]))
