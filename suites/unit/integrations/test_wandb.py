import pytest

pytestmark = pytest.mark.slow


def test_wandb_is_disabled_but_gives_its_config_back(passing_script, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    pytest.importorskip("wandb")

    passing_script("""
        import os
        import wandb
        from toy import Model, adamw, fsdp2, start, train

        # These come first, so that a broken integration fails before wandb can reach a server.
        assert os.environ["WANDB_MODE"] == "disabled"
        assert wandb.login.__module__.startswith("shardcheck.")

        assert wandb.login()
        run = wandb.init(project="toy", config={"lr": 0.01})
        assert run.disabled
        start()
        model = fsdp2(Model())
        train(model, adamw(model, lr=wandb.config.lr), lambda step: wandb.log({"step": step}))
    """)
