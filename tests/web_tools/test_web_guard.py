import pytest

from par_host import Host, ParError

FORBIDDEN = """
    127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.0.1 169.254.7.7 100.64.0.1 192.0.0.100 198.18.0.1 224.0.0.1
    255.255.255.255 :: ::1 fe80::1 fc00::1 fec0::1 ff0e::1 ::ffff:127.0.0.1 ::ffff:a00:1 ::10.0.0.1 ::ffff:0:10.0.0.1
    64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1::1 2001::1 2001:db8::1 2600::5efe:10.0.0.1
""".split()  # noqa: SIM905


async def test_addresses_that_are_not_public_are_refused_directly_by_name_and_by_redirect(web, net):
    call = await web()
    for address in FORBIDDEN:
        url = f"http://[{address}]/" if ":" in address else f"http://{address}/"
        net.names["mixed.test"] = ["93.184.216.34", address]
        net.serve("/go", status=302, location=url)
        for start in (url, "http://mixed.test/", "http://site.test/go"):
            assert (await call(start)).get("code") == "address_not_allowed", (address, start)
    assert {str(request.url) for request in net.requests} == {"http://93.184.216.34/go"}


async def test_odd_spellings_and_other_schemes(web, net):
    call = await web()
    for host in ("127.1", "2130706433", "0x7f000001", "0x7f.0.0.1", "0", "INNER.test", "[fe80::1%25eth0]"):
        assert (await call(f"http://{host}/", "read_webpage"))["code"] == "address_not_allowed", host
    for host in ("0177.0.0.1", "127.0.0.1.", "%31%32%37.0.0.1", "127。0。0。1", "xn--", "[::1%é]", "a" * 300):
        assert (await call(f"http://{host}/"))["code"] in ("invalid_url", "host_not_found", "address_not_allowed"), host
    bad = ["file:///a", "ftp://site.test/", "http://a:b@site.test/", "http://site.test:99999/", "http://[/"]
    for url in [*bad, "", "site.test", "http://site.test/a\r\nb"]:
        assert (await call(url))["code"] == "invalid_url", url
    assert not net.requests
    for url in bad:
        net.serve("/go", status=301, location=url)
        assert (await call("http://site.test/go"))["code"] == "invalid_url", url


async def test_the_checked_address_is_used_with_the_name_and_query_kept(web, net):
    net.names["site.test"] = ["2600::1", "64:ff9b::5db8:d822", "93.184.216.34"]
    net.down = {"2600::1", "64:ff9b::5db8:d822"}
    call = await web()
    assert (await call("http://site.test:81/a?q=1%262&r"))["url"] == "http://site.test:81/a?q=1%262&r"
    sent = net.requests[-1]
    assert (str(sent.url), sent.headers["host"]) == ("http://93.184.216.34:81/a?q=1%262&r", "site.test:81")
    assert net.lookups == ["site.test"]
    net.down.add("93.184.216.34")
    assert (await call("http://site.test/"))["code"] == "connection_failed"


async def test_the_composition_can_allow_them(web, net):
    for config in ({"allow": ["Inner.test."]}, {"allow": ["10.0.0.0/24"]}, {"allow": ["10.0.0.5"]}):
        call = await web(**config)
        assert (await call("http://inner.test/"))["content"] == "hello"
        net.serve("/go", status=307, location="//10.0.1.5/")
        assert (await call("http://inner.test/go"))["code"] == "address_not_allowed"
    assert (await (await web(allow_private=True))("http://inner.test/go"))["url"] == "http://10.0.1.5/"


async def test_redirects_are_bounded(web, net):
    net.serve("/go", status=302, location="go")
    assert (await (await web())("http://site.test/go"))["code"] == "too_many_redirects"
    assert len(net.requests) == 11


async def test_unusable_settings_are_refused():
    allows = [{"allow": [entry]} for entry in ("http://a.test", "*.test", "10.0.0.1/8", "a.test:80", "10.0.0")]
    searches = [{"backend": "searxng"}, {"backend": "brave"}, {"backend": "brave", "api_key": "hunter2 é"}]
    for config in allows + [{"search": search} for search in searches]:
        with pytest.raises(ParError, match=r"host name|url must|api_key") as raised:
            async with Host.from_dict({"plugins": {"web_tools": config}}):
                pass
        assert "hunter2" not in str(raised.value)
