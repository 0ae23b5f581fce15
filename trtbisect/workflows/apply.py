"""`trtbisect apply`: write the mixed model that a plan describes."""

from pathlib import Path

from trtbisect.core.candidate import Candidate
from trtbisect.core.files import check_destination
from trtbisect.core.options import StrPath
from trtbisect.core.plan import Plan
from trtbisect.core.results import ApplyResult
from trtbisect.graph.places import pins_of
from trtbisect.graph.write import write_model
from trtbisect.reference.prepared import PreparedModel


def apply(model: StrPath, plan: Plan | StrPath, output: StrPath) -> ApplyResult:
    """Also for a re-export with new weights. A model that the plan does not fit is refused."""
    plan, plan_files = Plan.given(plan)
    prepared = PreparedModel.load(Path(model).expanduser(), plan.precision).rescaled(plan.rescaling)
    # A plan for weak typing may count on the parser's folding, which harms no other plan.
    prepared.converter.fold_statistics()
    pins = pins_of(plan, prepared.flow)
    output = Path(output).expanduser()
    check_destination(output, [*prepared.files, *plan_files])
    files = write_model(
        prepared.converter.convert(
            Candidate.pinning(pins), {pin.node: pin.cause for pin in plan.pins}
        ),
        output,
    )
    advice = "Nothing was run. To check the plan on these weights, use `trtbisect compare --plan`."
    return ApplyResult(
        ok=True,
        model=prepared.files[0],
        precision=plan.precision,
        pinned=prepared.flow.in_order(pins),
        files=files,
        notes=[
            *prepared.notes,
            *["It is rescaled as the plan says."] * bool(plan.rescaling),
            advice,
        ],
    )
