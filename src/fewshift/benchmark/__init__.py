"""Run benchmark grids, and generate the paper's tables and figures from the stored runs."""

from fewshift.utils.errors import require_pytorch

require_pytorch("The benchmark")

from fewshift.benchmark.figures import figures
from fewshift.benchmark.running import dry_run, run
from fewshift.benchmark.tables import table

__all__ = ["dry_run", "figures", "run", "table"]
