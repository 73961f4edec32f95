// Reductions, with the pointwise work before and after them.
//
// A team takes one row (or WIDTH rows side by side) and goes over it in PASSES, each of which sums the totals
// that need only earlier ones: a mean, then a variance. A last pass stores the results that have a value at each
// point. If the row IS_RESIDENT, each member loads its RUNS runs once and keeps them in registers. Otherwise every
// pass streams the row again, RUNS runs at a time. With a PARTS_AXIS, each team takes only a share of its row.

constexpr int FIRST_KEPT = ALONG_ROWS ? 0 : REDUCED_RANK, END_KEPT = FIRST_KEPT + RANK - REDUCED_RANK;
constexpr int FIRST_REDUCED = ALONG_ROWS ? END_KEPT : 0;

struct Row {
  const Arguments& args;
  const int team = TEAM_VARIES ? args.team : TEAM, member = member_index(team);
  Point start = {};
  Index first_run, end_run;
  bool exists;
  Totals totals;
  Expression<1, WIDTH> work[RUNS];

  // A team past the last row works on that row too, as its waves must reach the barriers, but stores nothing.
  DEVICE Row(const Arguments& args, Index block) : args(args) {
    const Index row = block * (TEAM_VARIES ? args.teams : TEAMS) + team_index(team);
    exists = row < args.rows;
    locate<FIRST_KEPT, END_KEPT>(start, smaller(row, args.rows - 1), args);
    if (!ALONG_ROWS) start.along[COLUMN_AXIS] *= WIDTH;
    first_run = PARTS_AXIS < 0 ? 0 : start.along[PARTS_AXIS < 0 ? 0 : PARTS_AXIS] * args.runs_per_part;
    end_run = PARTS_AXIS < 0 ? args.runs : smaller(first_run + args.runs_per_part, args.runs);
  }

  DEVICE Point point(Index run) const {
    Point at = start;
    locate<FIRST_REDUCED, FIRST_REDUCED + REDUCED_RANK>(at, run, args);
    if (ALONG_ROWS) at.along[COLUMN_AXIS] *= WIDTH;
    return at;
  }

  DEVICE void load(Index first) {
    UNROLL for (int i = 0; i < RUNS; ++i) {
      if (TEAM_VARIES && i * team >= end_run) break;
      work[i].load(args, point(FILLS_TEAM ? first + i * team : smaller(first + i * team, end_run - 1)));
    }
  }

  DEVICE void prefetch() {
    if (!exists) return;
    UNROLL for (int i = 0; i < RUNS; ++i) work[i].prefetch(args, point(smaller<Index>(member + i * team, end_run - 1)));
  }

  template <int PASS>
  DEVICE void run(Index first) {
    UNROLL for (int i = 0; i < RUNS; ++i) {
      if (TEAM_VARIES && i * team >= end_run) break;
      if (FILLS_TEAM || first + i * team < end_run) work[i].template run<PASS>(args, point(first + i * team), totals);
    }
  }

  template <int PASS>
  DEVICE void pass() {
    if constexpr (IS_RESIDENT) {
      run<PASS>(first_run + member);
    } else {
      _Pragma("unroll 1") for (Index first = first_run + member; first < end_run; first += RUNS * TEAM) {
        load(first);
        run<PASS>(first);
      }
    }
  }

  template <int PASS = 0>
  DEVICE void sum() {
    pass<PASS>();
    // The block has nothing more to load, so it keeps memory busy with a later block's rows.
    if (PREFETCHES && PASS == 0 && args.blocks_ahead > 0) Row(args, block_index() + args.blocks_ahead).prefetch();
    totals.template complete<PASS>(team);
    if constexpr (PASS + 1 < PASSES) sum<PASS + 1>();
  }
};

KERNEL(THREADS, 1) ENTRY(KERNEL_ARGUMENT Arguments args) {
  await_earlier_kernels();
  Row row(args, block_index());
  if constexpr (IS_RESIDENT) row.load(row.first_run + row.member);
  row.sum();
  if (!row.exists) return;
  if constexpr (STORES_POINTS) row.pass<STORE_POINTS>();
  if (row.member == 0) {
    Expression<1, WIDTH> whole;
    whole.load(args, row.start);
    whole.run<STORE_ROWS>(args, row.start, row.totals);
  }
}
