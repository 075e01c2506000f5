"""Find a linear-Gaussian state-space model in a program, and run the Kalman filter on it.

The law is in `rules/gaussian_sums/kalman.py`. It takes these files in order:

1. `noise.py` writes the program as a function of standard normal noise.
2. `timeline.py` finds the axis of each of that function's values along which time runs.
3. `step.py` joins its scans, and the work before and after them, into one step.
4. `matrices.py` tells separate series apart, and reads the matrices off the step.
5. `filter.py` and `likelihood.py` are the arithmetic, and know nothing of programs.
"""
