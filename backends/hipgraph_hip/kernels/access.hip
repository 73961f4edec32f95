// Finding and moving the elements that one thread works on.
//
// A kernel walks a space of RANK axes, and each array has a stride along each of them. A thread takes a
// patch of ROWS x COLUMNS points on the last two axes. The scheduler picks patch sizes that divide the
// extents, so a patch is wholly inside the space or wholly outside.

constexpr int ROW_AXIS = RANK > 1 ? RANK - 2 : 0, COLUMN_AXIS = RANK - 1;

struct Point { Index along[RANK]; };

// Sets the digits from FIRST up to END by reading `position` in mixed radices.
template <int FIRST, int END>
DEVICE void split_digits(
    Index* digits, Index position, const Index* radices, const u32* multipliers, const u32* shifts) {
  UNROLL for (int i = END - 1; i > FIRST; --i) {
    Index quotient;
    if constexpr (sizeof(Index) == 4) quotient = (multiply_high(position, multipliers[i]) + u32(position)) >> shifts[i];
    else quotient = position / radices[i];
    digits[i] = position - quotient * radices[i];
    position = quotient;
  }
  digits[FIRST] = position;
}

template <int FIRST, int END>
DEVICE void locate(Point& at, Index position, const Arguments& args) {
  split_digits<FIRST, END>(at.along, position, args.radices, args.multipliers, args.shifts);
}

// An array's strides. Bit i of MOVING is clear where stride i is 0, and UNIT_AXIS has a stride of 1.
template <u32 MOVING, int UNIT_AXIS = -1>
DEVICE Index offset_of(const Index* strides, Point at, int row = 0, int column = 0) {
  auto stride = [&](int axis) { return !(MOVING >> axis & 1) ? 0 : axis == UNIT_AXIS ? 1 : strides[axis]; };
  Index offset = 0;
  UNROLL for (int axis = 0; axis < RANK; ++axis) offset += at.along[axis] * stride(axis);
  return offset + row * stride(ROW_AXIS) + column * stride(COLUMN_AXIS);
}

// How a patch lies in memory: as aligned runs along its rows or its columns, or in any other way.
enum class Lay { BY_ROWS, BY_COLUMNS, SCATTERED };

// A patch of one array. Its elements are numbered row by row.
template <class T, int ROWS, int COLUMNS, Lay LAY, u32 MOVING>
struct Patch {
  static constexpr bool IS_TRANSPOSED = LAY == Lay::BY_COLUMNS;
  static constexpr int LENGTH = LAY == Lay::BY_ROWS ? COLUMNS : IS_TRANSPOSED ? ROWS : 1;
  static constexpr int RUNS = ROWS * COLUMNS / LENGTH;
  static constexpr int UNIT_AXIS = LAY == Lay::BY_ROWS ? COLUMN_AXIS : IS_TRANSPOSED ? ROW_AXIS : -1;
  Run<T, LENGTH> runs[RUNS];

  static DEVICE int element(int run, int i) { return IS_TRANSPOSED ? i * COLUMNS + run : run * LENGTH + i; }

  static DEVICE Index offset(const Index* strides, const Point& at, int run) {
    return offset_of<MOVING, UNIT_AXIS>(strides, at, element(run, 0) / COLUMNS, element(run, 0) % COLUMNS);
  }

  DEVICE void load(const T* array, const Index* strides, const Point& at) {
    UNROLL for (int run = 0; run < RUNS; ++run) runs[run].load(array + offset(strides, at, run));
  }

  static DEVICE void prefetch(const T* array, const Index* strides, const Point& at) {
    UNROLL for (int run = 0; run < RUNS; ++run) prefetch_to_cache(array + offset(strides, at, run));
  }

  DEVICE Value<T> operator[](int i) const {
    return IS_TRANSPOSED ? runs[i % COLUMNS][i / COLUMNS] : runs[i / LENGTH][i % LENGTH];
  }

  // Element i, read now. The compiler loads each run once, however many of its elements are asked for.
  static DEVICE Value<T> fetch(const T* array, const Index* strides, const Point& at, int i) {
    Patch patch;
    patch.load(array, strides, at);
    return patch[i];
  }

  // An array that is smaller than the space is written from the start of each axis that it lacks.
  template <u32 LACKING>
  static DEVICE void store(T* array, const Index* strides, const Point& at, const Value<T>* values) {
    UNROLL for (int axis = 0; axis < RANK; ++axis) {
      if ((LACKING >> axis & 1) && at.along[axis] != 0) return;
    }
    UNROLL for (int run = 0; run < RUNS; ++run) {
      Run<T, LENGTH>::of_values([&](int i) { return values[element(run, i)]; }).store(array + offset(strides, at, run));
    }
  }
};

template <class Position>
DEVICE bool is_within(Position position, Index size) { return position >= 0 && position < size; }

template <class T>
DEVICE void store_one(T* address, Value<T> value) {
  Run<T, 1>::of_values([&](int) { return value; }).store(address);
}
