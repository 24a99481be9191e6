"""The grouped and the MXFP4 GEMMs on the CPU."""

from expert_calls import Cpu
from expert_checks import DenseMxfp4Checks, GroupedChecks


class TestOnTheCpu(GroupedChecks, DenseMxfp4Checks):
    device = Cpu
