"""Operator search: an evolutionary algorithm finds the chains that give source images the shots' statistics."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sista_edge.progress import Progress, Stage
from sista_edge.runtime.adapt.label_statistics import rank_within_class
from sista_edge.runtime.adapt.stage import AdaptationContext, Overrides
from sista_edge.runtime.adapt.style import DomainModel, StyleStage
from sista_edge.runtime.adapt.style.chain import Operator, OperatorStyle, create_operators, create_random_style
from sista_edge.runtime.adapt.style.objective import COVARIANCE_IMAGE_COUNT, Chains, Objective
from sista_edge.runtime.adapt.style.operators import PARAMETER_COUNT
from sista_edge.runtime.data.image_store import ImageSet

INITIAL_STRENGTHS = (0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95)
MAX_CHAIN_CLASS = 4  # longer chains compete with those of this length
STYLES_PER_GROUP = 64


@dataclass(frozen=True)
class StyleSearch(StyleStage):
    options = ("steps",)
    record_key = "style_search"

    generations: int = 14
    population_size: int = 48
    elite_count: int = 4  # per chain length
    # The cost of each enabled operator. Without it, operators also imitate the content of the shot.
    operator_penalty: float = 8.0
    # A shot is from the source domain if no chain beats the identity by this margin, and it is no outlier.
    identity_margin: float = 4.0
    temperature: float = 3.0  # of the softmax over the elites' costs, from which the styles are drawn
    discarded_operators: tuple[str, ...] = ()  # they explain the shot in the search, and are left out of its result

    def with_overrides(self, overrides: Overrides) -> Self:
        return replace(self, generations=overrides.limit_steps(self.generations))

    def count_work(self, sample_count: int) -> dict[Stage, int]:
        return {Stage.SEARCH_STYLE: self.generations}

    def fit_style(self, domain: DomainModel, context: AdaptationContext) -> DomainModel:
        shots = context.inputs.shots
        if shots is None:
            return replace(domain, style=create_random_style())
        images = domain.content.load_images(COVARIANCE_IMAGE_COUNT, context.progress)
        return replace(domain, style=estimate_target_style(shots, images, self, context.progress))


def estimate_target_style(shots: Tensor, content: ImageSet, settings: StyleSearch, progress: Progress) -> OperatorStyle:
    """Fit the operator chain to `shots`, which are N×3×H×W from -1 to 1, on `content`, which is bytes."""
    shots = (shots + 1) / 2
    operators = create_operators(shots)
    objective = Objective(content, operators, settings.operator_penalty)
    singles = objective.evaluate_chains(*_create_single_operator_chains(operators))
    identity = singles[torch.tensor([0])]
    targets = objective.group_shots(shots)
    total_units = len(targets) * settings.generations
    styles: list[Chains] = []
    for target in targets:
        elites = _select_elites(singles, objective.compute_costs(singles, target), settings.elite_count)
        for generation in range(1, settings.generations):
            progress.report_units(Stage.SEARCH_STYLE, len(styles) * settings.generations + generation, total_units)
            costs = objective.compute_costs(elites, target)
            parents = elites[_draw_by_cost(costs, 4 * settings.temperature, settings.population_size)]
            offspring = objective.evaluate_chains(*_create_offspring(parents, singles, objective, target))
            population = elites + offspring
            elites = _select_elites(population, objective.compute_costs(population, target), settings.elite_count)
        costs = objective.compute_costs(elites, target)
        is_explained = objective.compute_costs(identity, target) > costs[0] + settings.identity_margin
        if not (is_explained or objective.is_outlier(target)):
            styles.append(identity[torch.zeros(STYLES_PER_GROUP, dtype=torch.long)])
        else:
            costs = costs.masked_fill(~elites.enabled.any(1), math.inf)
            styles.append(elites[_draw_by_cost(costs, settings.temperature, STYLES_PER_GROUP)])
    progress.report_units(Stage.SEARCH_STYLE, total_units, total_units)
    chains = sum(styles[1:], styles[0])
    is_kept = torch.tensor([operator.name not in settings.discarded_operators for operator in operators])
    return OperatorStyle(operators, chains.enabled & is_kept, chains.values)


def _draw_by_cost(costs: Tensor, temperature: float, count: int) -> Tensor:
    return torch.multinomial((-costs / temperature).softmax(0), count, replacement=True)


def _create_single_operator_chains(operators: tuple[Operator, ...]) -> tuple[Tensor, Tensor]:
    """Return the identity chain, then each of `operators` at each of `INITIAL_STRENGTHS`."""
    operator_count = len(operators)
    strengths = torch.tensor(INITIAL_STRENGTHS).repeat_interleave(operator_count)
    enabled = torch.eye(operator_count, dtype=torch.bool).repeat(len(INITIAL_STRENGTHS), 1)
    values = torch.rand(1 + len(enabled), operator_count, PARAMETER_COUNT)
    values[1:, :, 0] = strengths[:, None]
    for index, operator in enumerate(operators):
        values[:, index, 1 : 1 + len(operator.initial_values)] = torch.tensor(operator.initial_values)
    return torch.cat([torch.zeros_like(enabled[:1]), enabled]), values


def _select_elites(chains: Chains, costs: Tensor, count: int) -> Chains:
    """Return the best `count` sets of operators of each size, best first.

    A simple explanation thus survives beside a complex one, and one set cannot displace all the others.
    """
    operator_sets = chains.enabled.unique(dim=0, return_inverse=True)[1]
    costs = costs.masked_fill(rank_within_class(operator_sets, -costs) > 0, math.inf)
    is_elite = rank_within_class(chains.enabled.sum(1).clamp(max=MAX_CHAIN_CLASS), -costs) < count
    indices = (is_elite & costs.isfinite()).nonzero()[:, 0]
    return chains[indices[costs[indices].argsort()]]


def _create_offspring(parents: Chains, singles: Chains, objective: Objective, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return one mutation of each of `parents`: perturbed parameters, or an operator more or fewer."""
    count = len(parents.enabled)
    enabled = parents.enabled.clone()
    scales = 0.3 * torch.rand(count, 1, 1).square() * (torch.rand_like(parents.values) < 0.6)
    values = (parents.values + scales * torch.randn_like(scales)).clamp(0, 1)

    # The effects of operators are nearly additive, which predicts the cost of each addition with no simulation.
    rows = torch.arange(count // 3)
    effects = singles.statistics[1:] - singles.statistics[0]
    predictions = Chains(enabled[rows, None] | singles.enabled[1:], values, parents.statistics[rows, None] + effects)
    is_present = (enabled[rows, None] & singles.enabled[1:]).any(2)
    costs = objective.compute_costs(predictions, target).masked_fill(is_present, math.inf)
    temperatures = torch.logspace(0, 1.5, len(rows))[:, None]  # high ones allow for operators that interact
    additions = singles[1 + torch.multinomial((-costs / temperatures).softmax(1), 1)[:, 0]]
    enabled[rows] |= additions.enabled
    values[rows] = torch.where(additions.enabled[..., None], additions.values, parents.values[rows])

    rows = torch.arange(count - count // 8, count)
    enabled[rows, (enabled[rows] * torch.rand(enabled[rows].shape)).argmax(1)] = False
    return enabled, values
