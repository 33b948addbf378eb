"""Use the admin page through a test client as its owner would: read, follow links, press."""

from urllib.parse import urlencode

from bs4 import BeautifulSoup


def words(element):
    return " ".join(element.get_text().split()) if element else ""


class Owner:
    def __init__(self, client, path="/"):
        self.client, self.path = client, path

    def open(self, **query):
        return self.go(f"?{urlencode(query)}")

    def go(self, link):
        return Page(self, link, self.client.get(self.path + link))

    def send(self, form, link="?"):
        response = self.client.post(self.path + link, data=form)
        if response.status_code == 303:
            return self.go(response.headers["Location"])
        return Page(self, link, response)


class Page:
    def __init__(self, owner, link, response):
        self.owner, self.link, self.status = owner, link, response.status_code
        self.soup = BeautifulSoup(response.text, "html.parser")
        self.text = words(self.soup.body)
        self.notice = self.read("#notice")
        self.buttons = [words(button) for button in self.soup.select("button")]

    def read(self, selector):
        return words(self.soup.select_one(selector))

    def read_all(self, selector):
        return [words(element) for element in self.soup.select(selector)]

    def fact(self, label):
        return words(self.soup.find("dt", string=label).find_next("dd"))

    def _find(self, tag, label, within):
        found = [e for e in self.soup.select(f"{within} {tag}") if words(e).startswith(label)]
        exact = [element for element in found if words(element) == label]
        assert found, f"no {label!r} in: {self.text}"
        return (exact or found)[0]

    def form(self, label, within=""):
        button = self._find("button", label, within)
        fields = [*button.parent.select("input"), button]
        return {field["name"]: field["value"] for field in fields if field.has_attr("name")}

    def press(self, label, within=""):
        link = self._find("button", label, within).parent.get("action", self.link)
        return self.owner.send(self.form(label, within), link)

    def follow(self, label, within=""):
        return self.owner.go(self._find("a", label, within)["href"].partition("#")[0])

    def reload(self):
        return self.owner.go(self.link)
