"""Targets that promise less than the local device has."""

import dataclasses

from pumice.plan.target import Feature, Limits
from pumice.vulkan import open_device


def shrunken(without=(), **limits):
    target = open_device(None).target
    limits = dataclasses.replace(target.limits, **limits)
    return [dataclasses.replace(target, limits=limits, features=target.features - set(without))]


def as_a_gpu(cores=1):
    """With the tilings that fetch ahead, which a software driver is otherwise spared."""
    return [dataclasses.replace(shrunken(shared_bytes=1 << 15)[0], software=False, cores=cores)]


def bare(**limits):
    """No optional feature, and the least limits that Vulkan allows. It keeps NaN if the device can."""
    return shrunken(set(Feature) - {Feature.FLOAT_CONTROLS}, **dataclasses.asdict(Limits()) | limits)
