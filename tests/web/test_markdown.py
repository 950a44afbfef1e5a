import hashlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

RENDER = """async text => {
    const root = document.createElement("div");
    root.append(...(await import("/dashboard/files/markdown.js")).markdown(text));
    for (const bar of root.querySelectorAll(".code > .row")) bar.remove();
    for (const wrapper of root.querySelectorAll("div, span")) wrapper.replaceWith(...wrapper.childNodes);
    return [root.innerHTML, root.textContent];
}"""


@pytest.fixture(scope="module")
def render(browser, shared):
    with browser.new_page() as page:
        page.goto(shared[0].url)
        yield lambda text: page.evaluate(RENDER, text)


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("a\r\nb\n\nc", "<p>a\nb</p><p>c</p>"),
        ("*a* __b__ ***c*** ~~d~~", "<p><em>a</em> __b__ <em><strong>c</strong></em> <s>d</s></p>"),
        ("**a *b* c** *d **e** f*", "<p><strong>a <em>b</em> c</strong> <em>d <strong>e</strong> f</em></p>"),
        ("**a *b***", "<p><strong>a <em>b</em></strong></p>"),
        (r"snake_case_name 2 * 3 * 4 \*x\* **open", "<p>snake_case_name 2 * 3 * 4 *x* **open</p>"),
        ("`a *b*` ``c ` d``", "<p><code>a *b*</code> <code>c ` d</code></p>"),
        ("```py\n<b>\n\n# x\n```\ny", "<pre><code>&lt;b&gt;\n\n# x</code></pre><p>y</p>"),
        *((text, f"<p>{text}</p>") for text in ("2*3*4, (a)*b*c", "x**2 + y**2", r"$a *b + c* d$ \[ _a_ \\ b \]")),
        *((text, f"<p>{text}</p>") for text in ("if a:\n  _b_ \\\n  c", "main.py", "[1]: source", "[a](data:,b)")),
        ("&amp; <script>a</script>", "<p>&amp;amp; &lt;script&gt;a&lt;/script&gt;</p>"),
        ("![a](https://x.test/a.png)", '<p><a href="https://x.test/a.png">a</a></p>'),
        ("$$\n- a\n$$\n$5 or *$6*", "<pre><code>$$\n- a\n$$</code></pre><p>$5 or <em>$6</em></p>"),
        ("*see `a*b`*\n\n    code", "<p><em>see <code>a*b</code></em></p><pre><code>code</code></pre>"),
        ("```\nstill coming", "<pre><code>still coming</code></pre>"),
        (
            "## Two\n---\n> q\n> > r",
            "<h4>Two</h4><hr><blockquote><p>q</p><blockquote><p>r</p></blockquote></blockquote>",
        ),
        ("3. a\n   - b\n\n4. c", "<ol><li><p>3. a</p><ul><li><p>b</p></li></ul></li><li><p>4. c</p></li></ol>"),
        ("- a\n  ```\n  b\n  ```", "<ul><li><p>a</p><pre><code>b</code></pre></li></ul>"),
        (
            "a | b\n--|:-\n|1|`2`|",
            "<table><thead><tr><th>a</th><th>b</th></tr></thead>"
            "<tbody><tr><td>1</td><td><code>2</code></td></tr></tbody></table>",
        ),
        (
            "[a](https://x.test/b_(c)) http://y.test.",
            '<p><a href="https://x.test/b_(c)">a</a> <a href="http://y.test">http://y.test</a>.</p>',
        ),
    ],
)
def test_markdown_becomes_its_elements(render, text, html):
    assert re.sub(r' (dir|class|title|target|rel|role|style)="[^"]*"', "", render(text)[0]) == html


@given(st.lists(st.sampled_from([*"*_`~|-># \n\\", "word", "- ", "1. ", "```", "<i>", "\n  ", "**"]), max_size=60))
def test_no_word_is_lost_and_no_tag_is_made(render, parts):
    # A fence's first line names its language, and is not shown.
    text = re.sub(r"(```|~~~).*", r"\1", "".join(parts))
    html, shown = render(text)
    assert shown.count("word") == text.count("word")
    assert "<i>" not in html


@pytest.mark.parametrize("unit", ["> ", "- ", "*a ", "[", "`a", "[a](", "http://", "|\n", "$a ", "1. ", "*a **a "])
def test_a_runaway_answer_is_still_shown(render, unit):
    assert render(unit * 20_000 + "end")[1].endswith("end")


def test_the_library_is_the_release_that_its_note_names(server):
    library, note = (server.http.get(f"/dashboard/files/markdown-it.{end}") for end in ("esm.min.mjs", "LICENSE.txt"))
    assert hashlib.sha256(library.content).hexdigest() in note.text
    assert re.search(r"markdown-it [\d.]+", library.text)[0] in note.text
