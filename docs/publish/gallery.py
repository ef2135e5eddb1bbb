"""The figures of the families and treatments."""

import math

import torch

from boundedpolicies.analysis import style
from boundedpolicies.exact import bias_map
from boundedpolicies.heads import Head

from .cloning import draw_cloning
from .pages import ROOT

FIGURES = ROOT / "docs/figures"
FAMILIES = ("tanh", "clipped", "truncated", "beta", "beta-wide", "discretized", "mixture")
ACTIONS = torch.linspace(-0.999, 0.999, 999, dtype=torch.float64)
LOCATIONS = torch.linspace(0, 2, 81, dtype=torch.float64)
#: Extra outputs that give each family two peaks.
EXTRA_OUTPUTS = {
    "discretized": -2 * torch.linspace(-5.5, 6.5, 41, dtype=torch.float64).cos(),
    "mixture": torch.tensor([0, -9, 0.4, -0.2, 0, 0.1, -1.4, 0, -1.2], dtype=torch.float64),
}
COLOURS = style.assign_colours([*FAMILIES, "clipped-naive", "clipped-misscored", "tanh-naive"])


def create_distribution(name, location, spread, extra_outputs=None, **options):
    head = Head(name, spread, **options)
    location = torch.as_tensor(location, dtype=torch.float64)
    log_scale = torch.tensor(math.log(2 * spread), dtype=torch.float64)
    if extra_outputs is None and head.output_count > 2:
        extra_outputs = location.new_zeros(*location.shape, head.output_count - 2)
    return head.create_distribution(location, log_scale, extra_outputs)


def draw_gallery():
    draw_problem()
    for name in FAMILIES:
        draw_family(name)
    draw_cloning(FIGURES / "cloning.png", COLOURS)
    draw_treatments()
    draw_inward_gradient()


def draw_box(axes, y_max, x_max=1.15):
    for bound in (-1, 1):
        axes.axvline(bound, color="0.6", linewidth=0.8, linestyle=":")
    axes.set(xlim=(-1.15, x_max), ylim=(0, y_max), xticks=[-1, 0, 1], yticks=[], xlabel="action")
    axes.spines["left"].set_visible(False)


def draw_distribution(axes, distribution, colour, y_max):
    """Draw the density, and a bar for the probability mass on each bound, or on each bin."""
    if distribution.is_discrete:
        width = distribution.get_bin_width()
        axes.bar(
            distribution.enumerate_support(), distribution.probs / width, 0.6 * width, color=colour
        )
        return
    density = distribution.log_prob(ACTIONS).exp()
    axes.plot(ACTIONS, density, color=colour)
    axes.fill_between(ACTIONS, density, color=colour, alpha=0.2, linewidth=0)
    for bound, mass in zip((-1, 1), map(float, distribution.atoms), strict=True):
        if mass > 0.005:
            height = 1.9 * y_max * mass
            axes.bar(bound, height, 0.07, color=colour, zorder=3)
            side = "right" if bound > 0 else "left"
            axes.text(0.93 * bound, height, f"{mass:.0%}", ha=side, va="center")


def draw_problem():
    location = 0.7
    spread = 0.25
    y_max = 2.0
    titles = {
        "clipped": "Clipped: mass piles on the bound",
        "tanh": "Squashed by tanh",
        "beta": "A Beta lives in the box",
    }
    with style.create_figure(FIGURES / "problem.png", 1, 4, 2.5, 1.5) as (row,):
        gaussian_axes, *family_axes = row
        unbounded_actions = torch.linspace(-1.15, 2.2, 600)
        density = torch.distributions.Normal(location, 2 * spread).log_prob(unbounded_actions).exp()
        gaussian_axes.plot(unbounded_actions, density, color="0.3")
        gaussian_axes.fill_between(
            unbounded_actions, density, where=unbounded_actions <= 1, color="0.85", linewidth=0
        )
        gaussian_axes.fill_between(
            unbounded_actions,
            density,
            where=unbounded_actions >= 1,
            color=COLOURS["clipped"],
            linewidth=0,
        )
        draw_box(gaussian_axes, y_max, x_max=2.2)
        gaussian_axes.set_title("A Gaussian ignores the bounds")
        for axes, (name, title) in zip(family_axes, titles.items(), strict=True):
            draw_distribution(
                axes, create_distribution(name, location, spread), COLOURS[name], y_max
            )
            draw_box(axes, y_max)
            axes.set_title(title)


def draw_family(name):
    cases = [(0, 0.1, 2.4), (1, 0.15, 4.5), (0, 0.6, 1.6)]
    panel_count = len(cases) + (name in EXTRA_OUTPUTS)
    path = FIGURES / f"{name}.png"
    with style.create_figure(path, 1, panel_count, 7.2 / panel_count, 1.15) as (row,):
        if name in EXTRA_OUTPUTS:
            distribution = create_distribution(name, 0, 0.3, EXTRA_OUTPUTS[name])
            draw_distribution(row[-1], distribution, COLOURS[name], 3.0)
            draw_box(row[-1], 3.0)
            row[-1].set(title="with extra outputs", xlabel="")
        for axes, (location, spread, y_max) in zip(row[: len(cases)], cases, strict=True):
            draw_distribution(
                axes, create_distribution(name, location, spread), COLOURS[name], y_max
            )
            draw_box(axes, y_max)
            axes.set(title=f"location {location}, spread {spread}", xlabel="")


def draw_treatments():
    spread = 0.15
    exact = bias_map(LOCATIONS.tolist(), [spread], distributions=["clipped"]).estimators
    exact = exact.query("objective == 'reward' and parameter == 'loc'").set_index("estimator")

    def get_mean_estimate(estimator):
        return exact.loc[estimator, "gradient"] + exact.loc[estimator, "bias"]

    def create_batch(name, **options):
        return create_distribution(name, LOCATIONS, spread, **options)

    gradient_label = "reward's gradient"
    curves = {
        "clipped-naive": (
            "entropy",
            create_batch("clipped").entropy_at(),
            create_batch("clipped-naive").entropy_at(),
        ),
        "tanh-naive": (
            "entropy",
            create_batch("tanh").entropy_at(),
            create_batch("tanh-naive").entropy_at(),
        ),
        "clipped-misscored": (
            gradient_label,
            get_mean_estimate("score"),
            get_mean_estimate("score-clipped"),
        ),
        "straight_through": (
            gradient_label,
            get_mean_estimate("score"),
            get_mean_estimate("straight-through"),
        ),
        "bounded_location": (
            "boundary mass",
            create_batch("clipped").boundary_mass(),
            create_batch("clipped", bounded_location=True).boundary_mass(),
        ),
    }
    for name, (quantity, baseline, treated) in curves.items():
        family = "tanh" if name == "tanh-naive" else "clipped"
        with style.create_figure(FIGURES / f"{name}.png", 1, 1, height=1.6) as ((axes,),):
            axes.plot(LOCATIONS, baseline, color=COLOURS[family], label=family)
            axes.plot(LOCATIONS, treated, "--", color="0.2", label=name)
            axes.set(xlabel="location", ylabel=quantity)


def draw_inward_gradient():
    lines = [
        ("score", "clipped", "-", COLOURS["clipped"]),
        ("straight-through", "straight_through", ":", COLOURS["tanh"]),
        ("inward", "inward_gradient", "--", "0.2"),
    ]
    with style.create_figure(FIGURES / "inward_gradient.png", 1, 2, height=1.6) as (row,):
        for axes, optimum in zip(row, (0.5, 1.5), strict=True):
            exact = bias_map(LOCATIONS.tolist(), [0.15], optimum=optimum, distributions=["clipped"])
            table = exact.estimators.query("parameter == 'loc'").set_index("estimator")
            for estimator, label, line_style, colour in lines:
                estimates = table.loc[estimator, "gradient"] + table.loc[estimator, "bias"]
                axes.plot(LOCATIONS, estimates, line_style, color=colour, label=label)
            axes.set(title=f"optimum {optimum}", xlabel="location", ylabel="reward's gradient")
