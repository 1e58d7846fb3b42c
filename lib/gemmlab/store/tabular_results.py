"""A result set that also provides its results as data frames."""

from functools import cached_property
from typing import TYPE_CHECKING

from gemmlab.store.runs import ResultSet

if TYPE_CHECKING:
    from pandas import DataFrame


class TabularResultSet(ResultSet):
    """Builds each data frame, and imports pandas, on first use."""

    @cached_property
    def results(self) -> "DataFrame":
        """`reported_results`, as a data frame."""
        from gemmlab.store import tables  # pandas is slow to import, and findings do not need it.

        return tables.build_results_frame(self, self.reported_results)

    @cached_property
    def every_result(self) -> "DataFrame":
        """`all_results`, as a data frame."""
        from gemmlab.store import tables

        return tables.build_results_frame(self, self.all_results)

    @cached_property
    def comparisons(self) -> "DataFrame":
        from gemmlab.store import tables

        return tables.build_comparisons_frame(self.get_comparisons())

    @cached_property
    def speedups(self) -> "DataFrame":
        """The within-run comparisons as a data frame, joined with their subjects' columns."""
        from gemmlab.store import tables

        return tables.build_speedups_frame(
            self.results, tables.build_comparisons_frame(self.get_comparisons())
        )
