from pathlib import Path

from par_host import Host


async def test_damaged_utf8_is_not_misread_and_a_folders_name_makes_no_file():
    Path("damaged.txt").write_bytes("café 中\n".encode() + b"\xff\n")
    async with Host.from_dict({"plugins": {"file_tools": {}}}) as host:
        assert "encoding is damaged" in (await host.tools.call("read", {"path": "damaged.txt"})).content
        assert (await host.tools.call("write", {"path": "new/", "content": "a"})).code == "not_a_file"
    assert not Path("new").exists()
