"""Reading a page that is open in the browser."""


def drawn(page, selector):
    """Each trace's name and y."""
    return dict(page.locator(f"{selector} .trace").evaluate_all("all => all.map(one => [one.line.name, one.line.y])"))


def chart(title):
    return f'figure:has(figcaption:text-is("{title}"))'


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
