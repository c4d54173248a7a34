"""The experiment behind `run --resume`."""

from dataclasses import replace

from shardcheck.data.checkpoints import Interrupted
from shardcheck.engine.experiments import Runner
from shardcheck.judge.evidence import Evidence, Resumption
from shardcheck.judge.saves.files import saves_of
from shardcheck.programs.program import Run
from shardcheck.programs.script.interrupting import AfterResuming, UntilPastASave
from shardcheck.programs.script.program import ScriptProgram


def launch_again(
    program: ScriptProgram, added: tuple[str, ...], runner: Runner, evidence: Evidence
) -> Evidence:
    """Does a second launch, on the files of a save, go on as the launch that saved them did?"""
    if not evidence.fsdp.finished:
        return evidence
    runner.require_one_machine()
    (unbroken,) = runner.launch("saving", Run(replace(program, until=UntilPastASave)))
    kept = unbroken.of_rank(0, Interrupted)
    saves = [save for save in saves_of(unbroken) if save.tensors]
    resumption = Resumption(0, unbroken, None, unbroken, has_arguments=bool(added))
    if unbroken.finished and saves:
        command = replace(program.command, arguments=(*program.command.arguments, *added))
        again = replace(program, command=command, until=AfterResuming, files=kept[-1].folder)
        (restored,) = runner.launch("resuming", Run(again))
        after = kept[-1].step or saves[-1].progress.steps
        resumption = replace(resumption, after=after, restored=restored)
    return replace(evidence, resumption=resumption)
