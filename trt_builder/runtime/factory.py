"""Making the runtime's objects for a network, by whether its blocks are traced."""

from torch import nn

from ..models import FAMILIES
from ..weights.lease import Lender
from ..weights.resident import ResidentWeights
from .accelerator import Accelerator
from .network import BoundNetwork
from .selection import BuildTarget, EngineSelector
from .unet.accelerator import UNetAccelerator
from .unet.network import BoundUNet


def bind_network(module: nn.Module, target: BuildTarget, lender: Lender | None = None) -> BoundNetwork:
    kind = BoundNetwork if FAMILIES[target.architecture.family].traced else BoundUNet
    lender = lender or ResidentWeights(target.host, target.device)
    return kind(module, target.architecture, target.host, target.device, lender)


def accelerator_for(network: BoundNetwork, selector: EngineSelector) -> Accelerator:
    return (Accelerator if network.family.traced else UNetAccelerator)(network, selector)
