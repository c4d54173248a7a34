import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_fabric_shards_on_the_cpu_when_asked_for_gpus(passing_script, package):
    pytest.importorskip(package)

    report = passing_script(f"""
        from {package} import Fabric
        from {package}.strategies import FSDPStrategy
        from toy import Block, Model, adamw, batches, loss_of

        strategy = FSDPStrategy(auto_wrap_policy={{Block}})
        fabric = Fabric(accelerator="cuda", devices=2, strategy=strategy)
        fabric.launch()
        fabric.seed_everything(0)
        model = fabric.setup_module(Model())
        optimizer = fabric.setup_optimizers(adamw(model))
        for tokens in batches():
            fabric.backward(loss_of(model, fabric.to_device(tokens)))
            optimizer.step()
            optimizer.zero_grad()
    """)

    assert report.units == 3
