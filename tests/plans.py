"""Plans as the runner has them just before it starts a rank."""

from trainmark.cluster.base import Cluster
from trainmark.runner.fit import fit_device, fit_sizes


def fitted_plan(plan, gpus=0):
    return plan if plan.standalone else fit_device(fit_sizes(plan, Cluster(), gpus), gpus)
