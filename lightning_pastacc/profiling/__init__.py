"""Which configuration suits this data set? Weight statistics, forecasts of final accuracy, and rankings."""

from lightning_pastacc.profiling.forecasts import Forecast, forecast
from lightning_pastacc.profiling.profiler import WeightProfiler
from lightning_pastacc.profiling.rankings import rank_distance
from lightning_pastacc.profiling.records import Record, load_records
from lightning_pastacc.profiling.statistics import weight_statistics

__all__ = ["Forecast", "Record", "WeightProfiler", "forecast", "load_records", "rank_distance", "weight_statistics"]
