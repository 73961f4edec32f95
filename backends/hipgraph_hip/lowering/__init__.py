"""From a program's nodes to the few primitives that the fuser and the kernels know."""
