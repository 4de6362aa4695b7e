"""What the GPU vendors share: Triton kernels, their scheduling and launch, and their emulator.

A plan schedules its work on the host, and then launches a fixed set of kernels.
"""
