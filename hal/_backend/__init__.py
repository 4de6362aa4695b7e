"""Backends, their capabilities, plans and kernels, and how a backend is found."""
