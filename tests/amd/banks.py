"""Counting LDS bank conflicts in the addresses that an emulated kernel used.

LDS serves a wave's access in phases, each for one group of lanes. Two lanes of a group conflict if they need
different words of one bank. The groups are those of AMD's Composable Kernel documentation (CDNA 3), of AMD's
notes in Triton (gfx11 and gfx12) and of the HipKittens paper's measurements (CDNA 4).
"""

from collections import Counter, defaultdict

_WORD = 4

# For 128-bit reads, the group of each four lanes in a half-wave. Any other access takes its lanes in order.
_GROUPS_OF_EIGHT = (0, 1, 2, 3, 1, 0, 3, 2)
_GROUPS_OF_SIXTEEN = (0, 1, 1, 0, 1, 0, 0, 1)


def _banks(chip, is_write):
    return 64 if chip == "gfx950" and not is_write else 32


def _group(chip, lane, size, is_write):
    if size == 16 and not is_write and not chip.startswith("gfx12"):
        return lane // 32, (_GROUPS_OF_SIXTEEN if chip == "gfx950" else _GROUPS_OF_EIGHT)[lane % 32 // 4]
    return lane // (_banks(chip, is_write) * _WORD // max(size, _WORD))


def worst_conflicts(chip, launched):
    """For each kind of access, such as "read 128", the most turns that one group of lanes needs. 1 is no conflict."""
    wave_size = launched.function.notes[".wavefront_size"]
    visits, words = Counter(), defaultdict(set)
    for thread, site, address, size, is_write in launched.lds_accesses.tolist():
        # The lanes of a wave that are at one place in the code for the same time make one instruction.
        visits[thread, site] += 1
        wave, lane = divmod(thread, wave_size)
        phase = wave, site, visits[thread, site], _group(chip, lane, size, is_write)
        words[size, is_write, phase].update(range(address // _WORD, (address + size - 1) // _WORD + 1))
    worst = Counter()
    for (size, is_write, _), used in words.items():
        kind = f"{'write' if is_write else 'read'} {8 * size}"
        worst[kind] = max(worst[kind], *Counter(word % _banks(chip, is_write) for word in used).values())
    return dict(worst)
