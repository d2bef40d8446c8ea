"""dp-accounting's epsilon for each case on standard input. Its pins need an environment of its own."""

import json
import sys

import dp_accounting as dp


def epsilon(sampling, clients, cohort, releases, multiplier, delta, orders):
    relation, event = dp.NeighboringRelation.ADD_OR_REMOVE_ONE, dp.GaussianDpEvent(multiplier)
    if sampling == "exact":
        return dp.get_epsilon_gaussian(multiplier, delta)
    if sampling == "poisson":
        event = dp.PoissonSampledDpEvent(cohort / clients, event)
    elif sampling == "fixed":
        relation = dp.NeighboringRelation.REPLACE_ONE
        event = dp.SampledWithoutReplacementDpEvent(clients, cohort, dp.GaussianDpEvent(multiplier / 2))
    return dp.rdp.RdpAccountant(orders, relation).compose(event, releases).get_epsilon(delta)


print(json.dumps([epsilon(*case) for case in json.load(sys.stdin)]))
