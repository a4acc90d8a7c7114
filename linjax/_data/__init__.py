"""Users' data: its checks, and the rows and design matrices through which algorithms read it."""
