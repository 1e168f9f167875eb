"""The Newton loop, its line search, and the solvers that compute its search direction."""
