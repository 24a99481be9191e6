"""The MoE layer on the CPU."""

from expert_calls import Cpu
from moe_checks import MoeChecks


class TestOnTheCpu(MoeChecks):
    device = Cpu
