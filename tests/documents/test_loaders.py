import codecs
import io
import sys
import tracemalloc
import zipfile
from importlib.metadata import entry_points

import docx
import pytest
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject

from par_host import ParError

LOADERS = entry_points(group="par_host.loaders")
OLE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(504)
W = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
SENTENCE = "The café on the corner sells a “small” coffee for €5."


def pdf(*pages, **encryption):
    def table(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = PdfWriter()
    for text in pages:
        page, stream = writer.add_blank_page(200, 200), StreamObject()
        font = table(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
        page[NameObject("/Resources")] = table(Font=table(F1=font))
        stream.set_data(f"BT /F1 12 Tf 10 100 Td ({text}) Tj ET".encode())
        page.replace_contents(stream)
    if encryption:
        writer.encrypt(**encryption)
    writer.write(data := io.BytesIO())
    return data.getvalue()


def word(body, footnote=None):
    document = docx.Document()
    document.element.body[:] = parse_xml(f"<w:body {W}>{body}</w:body>")
    if footnote:
        xml = f"<w:footnotes {W}><w:footnote w:id='2'>{footnote}</w:footnote></w:footnotes>".encode()
        part = Part(PackURI("/word/footnotes.xml"), "application/xml", xml, document.part.package)
        document.part.relate_to(part, docx.opc.constants.RELATIONSHIP_TYPE.FOOTNOTES)
    document.save(data := io.BytesIO())
    return data.getvalue()


def run(text):
    return f"<w:r><w:t>{text}</w:t></w:r>"


def paragraph(text):
    return f"<w:p>{run(text)}</w:p>"


@pytest.mark.parametrize(
    ("extension", "text", "expected"),
    [
        ("txt", f"{SENTENCE}\nnext\n", f"{SENTENCE}\nnext\n"),
        ("md", f"---\na: b\n---\n{SENTENCE}\n", f"{SENTENCE}\n"),
        ("html", '<meta charset="utf-8">\n<p>Café “€5”</p>\n', "Café “€5”"),
        ("csv", 'name,note\nCafé,"“€5”\nnext"\n', "name: Café\nnote: “€5”\nnext"),
    ],
)
def test_every_encoding_and_line_end_reads_alike(load, extension, text, expected):
    forms = [(b"", name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")]
    for mark, encoding in [*forms, (codecs.BOM_UTF16_BE, "utf-16-be")]:
        for end in ("\n", "\r\n", "\r"):
            parts = load(extension, mark + text.replace("\n", end).encode(encoding))
            assert [part.text for part in parts] == [expected], (encoding, end)


@pytest.mark.parametrize("line", ["Über die Größe wird später entschieden.\n", "列車は五時に出発します。\n"])
def test_a_damaged_byte_spoils_no_other_text(load, line):
    [part] = load("txt", line.encode() * 3 + b"a\xffb\n")
    assert part.text == line * 3 + "a\ufffdb\n"
    [warning] = part.warnings
    assert "damaged" in warning and "(line 4)" in warning


def test_the_whole_file_decides_its_encoding(load):
    assert load("txt", b"a" * 200_000 + b" caf\xe9")[0].text.endswith(" café")
    assert load("txt", "Привет, мир".encode("utf-16-le"))[0].text == "Привет, мир"


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Über die Größe wird später entschieden, „sagte“ sie."),
        ("cp1252", "Der Brief endet mit „Gruß“ und einem Datum."),
        ("cp1250", "Pociąg odjeżdża z dworca głównego o godzinie piątej."),
        ("cp1251", "Поезд отправляется с главного вокзала в пять часов."),  # noqa: RUF001
        ("cp1253", "Το τρένο φεύγει από τον κεντρικό σταθμό στις πέντε."),  # noqa: RUF001
        ("cp932", "列車は五時に中央駅から出発します。"),
        ("gbk", "火车五点从中央车站出发。请提前到达。"),
        ("ascii", "\x1b[31mfailed\x1b[0m"),
    ],
)
def test_an_encoding_is_detected(load, encoding, text):
    assert load("txt", text.encode(encoding))[0].text == text


@pytest.mark.parametrize("extension", ["txt", "md", "html", "csv"])
def test_a_blank_file_has_no_parts(load, extension):
    assert load(extension, "") == load(extension, "\ufeff \r\n") == []


def test_front_matter_becomes_json_metadata(load):
    [part] = load("md", "---\ntitle: Plan\nday: 2024-05-01\ntags: [a, 2]\n3: .nan\n---\n\n# Body\n")
    assert part.text == "# Body\n"
    assert part.metadata == {"title": "Plan", "day": "2024-05-01", "tags": ["a", 2], "3": "nan"}
    assert load("md", '+++\ntitle = "Plan"\n+++\nBody')[0].metadata == {"title": "Plan"}


ALIASES = "a0: &a0 [x]\n" + "\n".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]" for n in range(30))


@pytest.mark.parametrize("between", ["Just a sentence.", "a: [", "a: &a [*a]", ALIASES], ids=range(4))
def test_what_is_not_front_matter_stays_in_the_text(load, between):
    [part] = load("md", text := f"---\n{between}\n---\nBody")
    assert (part.text, part.metadata) == (text, {})


def test_html_keeps_the_content_and_its_tables(load):
    [part] = load(
        "html",
        "<title>Tea &amp; cake</title><style>p {}</style><nav><a>Home</a></nav><h1>Menu</h1><script>x()</script>"
        "<table><tr><th>Item<th>Note<th>Price<tr><td><p>Green</p><p>tea</p><td><td>3</table>Bye<footer>Legal</footer>",
    )
    assert part.text == "Tea & cake\n\nMenu\nItem | Note | Price\nGreen tea | | 3\nBye"
    assert part.metadata == {"title": "Tea & cake"}


def test_html_is_read_in_its_declared_charset(load):
    assert load("htm", '<meta charset="windows-1251"><p>Привет'.encode("cp1251"))[0].text == "Привет"


TEA, PIE = "item: tea\nprice: 1,5", "item: pie\nprice: 2,5"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('item,price\ntea,"1,5"\npie, "2,5"', {2: TEA, 3: PIE}),
        ("item;price\ntea;1,5\npie;2,5\n", {2: TEA, 3: PIE}),
        ("item\tprice\ntea\t1,5\npie\t2,5\n", {2: TEA, 3: PIE}),
        ("sep=~\nitem~price\ntea~1,5\n", {2: TEA}),
        ("Prices, May\n\nitem;price\ntea;1,5\n;\n\npie;2,5\n", {1: "Prices, May", 4: TEA, 7: PIE}),
        ("Prices;;\nitem;price;\ntea;1,5;\n", {1: "Prices", 3: TEA}),
        ("A\nB\nC\nitem;price\ntea;1,5\n", {1: "A", 2: "B", 3: "C", 5: TEA}),
        ("Made:,May\na,b,c\n1,2,3\n", {1: "Made: May", 3: "a: 1\nb: 2\nc: 3"}),
        ("a,b\n1\n1,2,3\n,2\n", {2: "a: 1", 3: "a: 1\nb: 2\ncolumn 3: 3", 4: "b: 2"}),
        (",a,a\n1,2,3\n", {2: "column 1: 1\na: 2\na (2): 3"}),
        ('a,b\n"x\n\ny",1\n2,3\n', {2: "a: x\n\ny\nb: 1", 3: "a: 2\nb: 3"}),
        ("name\nRed, dark\nBlue\nGreen\n", {2: "name: Red, dark", 3: "name: Blue", 4: "name: Green"}),
        ("Who,,Cost,\na,b,c,d\n1,2,3,4\n", {1: "Who Cost", 3: "a: 1\nb: 2\nc: 3\nd: 4"}),
        (f"a,b\n{'1' * 100},x\0y\n", {2: f"a: {'1' * 100}\nb: xy"}),
        ("a,b\n", {1: "a b"}),
    ],
)
def test_csv_rows_are_labelled_and_numbered_as_in_a_spreadsheet(load, text, expected):
    assert {part.row: part.text for part in load("csv", text)} == expected


def test_a_csv_field_may_be_huge(load):
    value = "x;y\n" * 300_000 + "z"
    assert [part.text for part in load("csv", f'a,b\n1,"{value}"\n')] == [f"a: 1\nb: {value}"]


@pytest.mark.real
def test_csv_of_a_known_encoding_is_streamed(tmp_path):
    (path := tmp_path / "big.csv").write_text("a,b\n" + f"1,{'x' * 2000}\n" * 6000)
    parts = LOADERS["csv"].load()(path, encoding="utf-8")
    tracemalloc.start()
    try:
        assert sum(1 for _ in parts) == 6000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()


def test_a_pdf_has_a_part_for_each_page_with_text(load):
    parts = load("pdf", pdf("One", "", r"\256nal"))  # the fi ligature
    assert [(part.page, part.text) for part in parts] == [(1, "One"), (3, "final")]


@pytest.mark.parametrize("algorithm", ["RC4-128", "AES-128", "AES-256"])
def test_an_owners_password_does_not_bar_reading(load, algorithm):
    assert load("pdf", pdf("Open", user_password="", owner_password="x", algorithm=algorithm))[0].text == "Open"


def test_a_flawed_pdf_is_read_in_silence(load, caplog):
    assert load("pdf", b"junk\n" + pdf("One"))[0].text == "One"
    assert not caplog.records


def test_docx_is_read_in_order(load):
    box = f"<w:pict><w:txbxContent>{paragraph('Box')}</w:txbxContent></w:pict>"
    body = (
        f"<w:p>{run('Kept')}<w:r><w:tab/></w:r><w:ins>{run('new')}</w:ins><w:moveFrom>{run('old')}</w:moveFrom></w:p>"
        f"<w:tbl><w:tr><w:tc>{paragraph('a')}{paragraph('b')}</w:tc><w:tc>{paragraph('c')}</w:tc></w:tr></w:tbl>"
        '<w:p><w:r><m:AlternateContent xmlns:m="http://schemas.openxmlformats.org/markup-compatibility/2006">'
        f"<m:Choice>{box}</m:Choice><m:Fallback>{box}</m:Fallback></m:AlternateContent></w:r></w:p>"
        f"<w:sdt><w:sdtContent>{paragraph('Field')}</w:sdtContent></w:sdt>"
    )
    [part] = load("docx", word(body, footnote=paragraph("Note")))
    assert part.text == "Kept new\n\na b | c\n\nBox\n\nField\n\n[^f2]: Note"


def bomb(stated_size=None):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("word/document.xml", bytes(102 * 2**20))
        archive.filelist[0].file_size = stated_size or archive.filelist[0].file_size
    return data.getvalue()


@pytest.mark.parametrize(
    ("extension", "make", "code"),
    [
        ("pdf", lambda: pdf("Shut", user_password="x", algorithm="AES-256"), "encrypted_file"),
        ("pdf", lambda: pdf("", ""), "no_text_layer"),
        ("pdf", lambda: pdf("One")[:200], "corrupt_file"),
        ("pdf", lambda: b"", "corrupt_file"),
        ("docx", lambda: OLE + "EncryptedPackage".encode("utf-16-le"), "encrypted_file"),
        ("docx", lambda: OLE + "WordDocument".encode("utf-16-le"), "legacy_format"),
        ("docx", lambda: word("<w:p><w:r><w:drawing><pic/></w:drawing></w:r></w:p>"), "no_text_layer"),
        ("docx", lambda: word(paragraph("One"))[:2000], "corrupt_file"),
        pytest.param("docx", bomb, "expands_too_far", marks=pytest.mark.real),
        pytest.param("docx", lambda: bomb(stated_size=10), "expands_too_far", marks=pytest.mark.real),
        ("txt", lambda: b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "binary_file"),
        ("md", lambda: pdf("One"), "binary_file"),
        ("html", lambda: bytes(100), "binary_file"),
        ("csv", lambda: word(""), "binary_file"),
        ("txt", lambda: rb"{\rtf1 Hello}", "binary_file"),
        ("csv", lambda: 'a,b\n1,"2\n3,4\n', "unclosed_quote"),
    ],
)
def test_a_file_that_cannot_be_read_names_its_cause(load, caplog, extension, make, code):
    content = make()
    with pytest.raises(ParError) as caught:
        load(extension, content)
    assert caught.value.code == code and caught.value.remedy
    assert not caplog.records


@pytest.mark.parametrize("extension", ["txt", "md", "html", "csv", "pdf", "docx"])
def test_a_missing_file_is_unreadable(tmp_path, extension):
    with pytest.raises(ParError) as caught:
        list(LOADERS[extension].load()(tmp_path / "gone"))
    assert caught.value.code == "unreadable_file"


@pytest.mark.parametrize(
    ("extension", "module", "make"),
    [("pdf", "par_plugins.documents.loaders.pdf_pages", pdf), ("docx", "office_oxide", word)],
)
def test_a_missing_library_gives_the_install_command(load, monkeypatch, extension, module, make):
    content = make("")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ParError, match=r"\[documents\]"):
        load(extension, content)
