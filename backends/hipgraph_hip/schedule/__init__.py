"""From a group to kernels: the family, the tiles, the arguments and the grid."""
