// A matmul's operands for the portable loop: two matrices in memory.

DEVICE auto a_loader(const Arguments& args, Index batch, Index first_row) {
  const A* matrix = args.a + batch_offset(args.a_batch_strides, batch_point(args, batch));
  return Loader<A, TILE_M, A_K_MAJOR, A_VECTOR, false>(matrix, first_row, args.m, args.a_row_stride, args.a_k_stride);
}

DEVICE auto b_loader(const Arguments& args, Index batch, Index first_column) {
  const B* matrix = args.b + batch_offset(args.b_batch_strides, batch_point(args, batch));
  return Loader<B, TILE_N, B_K_MAJOR, B_VECTOR, true>(matrix, first_column, args.n, args.b_row_stride, args.b_k_stride);
}
