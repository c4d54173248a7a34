"""A whole job: it evaluates and saves after each epoch, and goes on from its last checkpoint.

shardcheck run --resume examples/save_and_resume.py
"""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(0)
training, validation = torch.randn(112, 16).split([96, 16])
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
for module in (model[0], model[2], model):
    fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def checkpoint():
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "schedule": schedule.state_dict()}


if Path("checkpoint").exists():
    dcp.load(state := checkpoint(), checkpoint_id="checkpoint")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    schedule.load_state_dict(state["schedule"])

sampler = DistributedSampler(training)
for epoch in range(schedule.last_epoch, 3):
    sampler.set_epoch(epoch)
    for x in DataLoader(training, batch_size=8, sampler=sampler):
        nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()
        optimizer.zero_grad()
    schedule.step()
    with torch.no_grad():
        print(f"epoch {epoch}: {nn.functional.mse_loss(model(validation), validation):.4f}")
    dcp.save(checkpoint(), checkpoint_id="checkpoint")
dist.destroy_process_group()
