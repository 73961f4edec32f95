// A reduction's running totals, and completing them across the team of threads that shares a row.
//
// ALONG_ROWS, memory runs along the reduced axes: a team is TEAM neighbouring threads, and all of a run goes into
// one total. Otherwise it runs across them: neighbouring threads are in different teams, and a run feeds WIDTH totals.
// If the TEAM_VARIES, its size is an argument and TEAM the largest, so that rows of many lengths share one kernel.

constexpr int TEAMS = THREADS / TEAM, MEMBER_DISTANCE = ALONG_ROWS ? 1 : TEAMS, TOTALS_PER_RUN = ALONG_ROWS ? 1 : WIDTH;
constexpr int WAVE_ROOM = MEMBER_DISTANCE < WAVE_SIZE ? WAVE_SIZE / MEMBER_DISTANCE : 1;
constexpr int WAVE_MEMBERS = TEAM < WAVE_ROOM ? TEAM : WAVE_ROOM;
constexpr int TEAM_WAVES = TEAM / WAVE_MEMBERS;

// What `Expression::run` does after the passes that sum.
constexpr int STORE_POINTS = -1, STORE_ROWS = -2;

DEVICE int team_index(u32 team = TEAM) { return ALONG_ROWS ? u32(thread_index()) / team : u32(thread_index()) % TEAMS; }
DEVICE int member_index(u32 team = TEAM) {
  return ALONG_ROWS ? thread_index() & (team - 1) : u32(thread_index()) / TEAMS;
}

template <class T>
DEVICE T highest() {
  if constexpr (is_floating<T>) return infinity();
  else return Bits<T>(-1) >> 1;
}

struct Sum {
  template <class T> static DEVICE T start() { return 0; }
  template <class T> static DEVICE T of(T a, T b) { return op::add(a, b); }
};

struct Product {
  template <class T> static DEVICE T start() { return 1; }
  template <class T> static DEVICE T of(T a, T b) { return op::mul(a, b); }
};

struct Max {
  template <class T> static DEVICE T start() { return -highest<T>() - !is_floating<T>; }
  template <class T> static DEVICE T of(T a, T b) { return op::max_op(a, b); }
#ifdef HAS_MAX_WITH_NAN
  static DEVICE float of(float a, float b) { return math::max_with_nan(a, b); }
#endif
};

struct Min {
  template <class T> static DEVICE T start() { return highest<T>(); }
  template <class T> static DEVICE T of(T a, T b) { return op::min_op(a, b); }
};

template <class T, class Combine>
struct Total {
  T values[TOTALS_PER_RUN];

  DEVICE Total() { UNROLL for (T& value : values) value = Combine::template start<T>(); }
  DEVICE T operator[](int i) const { return values[i % TOTALS_PER_RUN]; }
  DEVICE void add(int i, T value) { values[i % TOTALS_PER_RUN] = Combine::of((*this)[i], value); }

  // Leaves the whole total with every member, combined in an order that never changes.
  DEVICE void complete(int team = TEAM) {
    combine_in_wave(team);
    if constexpr (TEAM_VARIES) {
      if (team > WAVE_SIZE) combine_neighbouring_waves(team / WAVE_SIZE);
    } else if constexpr (TEAM_WAVES > 1) {
      auto slot = [](int wave, int i) {
        return reinterpret_cast<T*>(shared_memory) + (i * TEAM_WAVES + wave) * TEAMS + team_index();
      };
      const int wave = u32(member_index()) / WAVE_MEMBERS, place = u32(member_index(TEAM)) % WAVE_MEMBERS;
      UNROLL for (int i = 0; i < TOTALS_PER_RUN; ++i) {
        if (place == 0) *slot(wave, i) = values[i];
      }
      sync_block();
      *this = Total();
      UNROLL for (int first = 0; first < TEAM_WAVES; first += WAVE_MEMBERS) {
        UNROLL for (int i = 0; i < TOTALS_PER_RUN; ++i) {
          if (first + place < TEAM_WAVES) add(i, *slot(first + place, i));
        }
      }
      combine_in_wave(team);
      sync_block();
    }
  }

  DEVICE void combine_neighbouring_waves(int waves) {
    T* const slots = reinterpret_cast<T*>(shared_memory);
    const int wave = u32(thread_index()) / WAVE_SIZE;
    if (u32(thread_index()) % WAVE_SIZE == 0) slots[wave] = values[0];
    sync_block();
    *this = Total();
    for (int other = 0; other < waves; ++other) add(0, slots[(wave & -waves) + other]);
    sync_block();
  }

  DEVICE void combine_in_wave(int team) {
    UNROLL for (int members = 1; members < WAVE_MEMBERS; members *= 2) {
      if (TEAM_VARIES && members == team) return;
      UNROLL for (int i = 0; i < TOTALS_PER_RUN; ++i) add(i, exchanged(values[i], members * MEMBER_DISTANCE));
    }
  }
};
