"""What a wrapper gives to its next reduction, and what it has learnt from its last one."""

import torch


class StepState:
    """It outlives the wrapper's Reducers. The tensors are scalars on the wrapper's device, at fixed addresses."""

    def __init__(self, device: torch.device, may_skip: bool, has_norm: bool) -> None:
        # Whether steps can be skipped without the group having failed.
        self.may_skip = may_skip
        with torch.inference_mode(False):
            # 1 once a step has been lost after backward returned.
            self.lost_flag = torch.zeros((), dtype=torch.float32, device=device)
            # 1 then too, and also after a step that is to be skipped.
            self.skip_flag = self.lost_flag.clone() if may_skip else self.lost_flag
            self.norm = self.lost_flag.double() if has_norm else None
        self.weight = 1.0
        # The factor that turns the mean over all ranks into one over those that have not joined.
        self.scale = 1.0
        self.reductions = 0
