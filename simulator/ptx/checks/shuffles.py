"""What a shuffle takes from a lane that does not execute it is undefined, so it counts as unwritten."""

from zeroulp.simulator.ptx.checks.layout import ABSENT_LANE
from zeroulp.simulator.ptx.checks.state import Hazard, Varied, actor_of, of_launch
from zeroulp.simulator.ptx.forms import Form
from zeroulp.simulator.ptx.instructions.lanes import SHUFFLES, shuffle_sources
from zeroulp.simulator.ptx.instruments import Execute
from zeroulp.simulator.ptx.jit.control import first_lane, give, when
from zeroulp.simulator.ptx.jit.routines import Routine
from zeroulp.simulator.ptx.jit.values import U32, Value, flags_of, mask_of, select
from zeroulp.simulator.ptx.state import Warp


@Routine
def _read_absent(warp: Warp, lane: Value, source: Value) -> None:
    """Gives whether this run varies the read."""
    launch = of_launch(warp)
    launch.has_unwritten, site = 1, launch.sites[warp.pc]
    with when((launch.varied == Varied.UNWRITTEN) & (site.is_varied != 0)):
        with when((finding := site.finding).hazard == 0):
            finding.hazard, finding.reader = Hazard.UNWRITTEN, actor_of(warp, lane)
            finding.plane, finding.offset = ABSENT_LANE, source
        give(1)


def shuffle_rule(form: Form, execute: Execute) -> None:
    targets, _, b, c, _ = form.operands()
    sources, _ = shuffle_sources(form.choice(SHUFFLES), b, c)
    execute()
    with when(readers := mask_of(form.mask.to(U32) >> sources.view(U32) & 1 == 0) & form.mask):
        lane, target = first_lane(readers), targets.items()[0]
        with when(_read_absent(form.warp, lane, sources[lane])):
            if not target.is_sink:
                word = (of_launch(form.warp).fill * 0x01010101).to(U32)
                target.write(select(flags_of(readers), word, target.read(U32)))
