"""What the GPU vendors share: Triton kernels, their scheduling and launch, and their emulator."""
