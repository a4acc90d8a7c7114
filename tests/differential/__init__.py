"""Random hard problems, fitted by linjax and by independent float64 solvers."""
