"""The dashboard of a model with no experts."""

from playwright.sync_api import expect

from tests.support import tiny


def test_each_view_says_that_there_are_no_experts(sandbox, serve, visit, tmp_path):
    page = visit(serve(tiny.write_model(tmp_path / "m", **tiny.LLAMA)))
    expect(page.locator("#hit-rate-note")).to_have_text("no experts")
    for view in ("brain", "atlas"):
        page.locator(f"#{view}-tab").click()
        expect(page.locator(f"#{view}-title")).to_have_text("This model has no experts")
