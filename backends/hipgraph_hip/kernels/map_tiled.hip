// A pointwise expression over arrays of which some run along the columns and some along the rows.
// Each thread takes a two-dimensional patch, so both kinds move in whole runs and meet in registers.
// A block takes THREAD_ROWS x THREAD_COLUMNS patches, and the last two radices count such tiles.

KERNEL(THREAD_ROWS * THREAD_COLUMNS, 1) ENTRY(KERNEL_ARGUMENT Arguments args) {
  await_earlier_kernels();
  Point at;
  locate<0, RANK>(at, block_index(), args);
  Index& row = at.along[ROW_AXIS];
  Index& column = at.along[COLUMN_AXIS];
  row = (row * THREAD_ROWS + thread_index() / THREAD_COLUMNS) * PATCH_ROWS;
  column = (column * THREAD_COLUMNS + thread_index() % THREAD_COLUMNS) * PATCH_COLUMNS;
  if (row >= args.rows || column >= args.columns) return;

  Expression<PATCH_ROWS, PATCH_COLUMNS> work;
  work.load(args, at);
  work.finish(args, at);
}
