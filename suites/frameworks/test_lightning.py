from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("lightning"), reason="needs lightning"),
]

SCRIPT = """\
import lightning, torch
from lightning.pytorch.demos import Transformer
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)

class Language(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Transformer(vocab_size=50, ninp=16, nhid=32)

    def configure_model(self):
        if self.device_mesh:
            for each in [*(m for m in self.modules() if isinstance(m, LAYERS)), self.model]:
                fully_shard(each, mesh=self.device_mesh["data_parallel"])

    def training_step(self, tokens):
        loss = nn.functional.nll_loss(self.model(tokens, tokens), tokens.roll(1, 1).flatten())
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

lightning.seed_everything(0)
trainer = lightning.Trainer(accelerator="gpu", devices=2, strategy={}, precision="bf16-mixed")
trainer.fit(Language(), torch.utils.data.DataLoader(torch.randint(50, (64, 8)), batch_size=4))
"""


@pytest.mark.parametrize("fault", [False, True])
@pytest.mark.parametrize(
    "strategy",
    [
        pytest.param("FSDPStrategy(auto_wrap_policy=set(LAYERS))", id="fsdp1"),
        pytest.param("ModelParallelStrategy(2, 1)", id="fsdp2"),
    ],
)
def test_trainer(run, strategy, fault, monkeypatch):
    Path("train.py").write_text(SCRIPT.format(strategy))
    monkeypatch.syspath_prepend(Path.cwd())
    report = run("", "train", fault=fault)

    if not fault:
        assert (report["reached"], report["checks"]["saved"]) == (["saving", "end"], "pass")
