"""The figures that are drawn from results."""

from boundedpolicies.analysis.overview import draw_overview
from boundedpolicies.exact import bias_map, write_map

from .gallery import FIGURES
from .maps import MAPS
from .results import STUDIES, load_median_findings


def draw_result_figures():
    write_map(bias_map(), STUDIES / "exact")
    for algorithm, names in MAPS.items():
        draw_overview(load_median_findings(*names), FIGURES / f"{algorithm}-map.png")
