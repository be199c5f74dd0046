"""Kernels in C for float32 on a CPU, where torch's are a poor fit. Torch can stand in for each."""
