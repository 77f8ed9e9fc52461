from pathlib import Path

from par_host import Host, SkillService


async def test_a_file_that_notepad_named_is_reported():
    Path("skills/tidy").mkdir(parents=True)
    Path("skills/tidy/SKILL.md.txt").write_text("---\nname: tidy\ndescription: Tidies.\n---\nTidy up.")
    async with Host.from_dict({"plugins": {"skills": {"paths": ["skills"], "discover": False}}}) as host:
        (problem,) = await host.get(SkillService).problems()
    assert (problem.path.name, "Rename it" in problem.reason) == ("SKILL.md.txt", True)
