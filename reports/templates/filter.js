"use strict";
const form = document.getElementById("filter");
const [words, wanted, count] = form.elements;
const cases = [...document.querySelectorAll(".case")].map(element => ({
  element,
  name: element.querySelector(".name").textContent.toLowerCase(),
  status: element.querySelector(".status").textContent,
}));

function filter() {
  const parts = words.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const { element, name, status } of cases)
    element.hidden = !(parts.every(part => name.includes(part)) && ["", status].includes(wanted.value));
  for (const section of document.querySelectorAll("section"))
    section.hidden = Boolean(parts.length || wanted.value) && !section.querySelector(".case:not([hidden])");
  count.value = `${cases.filter(({ element }) => !element.hidden).length} of ${cases.length} cases`;
}

form.addEventListener("input", () => {
  filter();
  // The form sticks to the top of the window, so the first match may lie above what is in view.
  const list = form.parentElement;
  if (list.getBoundingClientRect().top < 0) list.scrollIntoView();
});
form.addEventListener("submit", event => event.preventDefault());
addEventListener("pageshow", filter);  // the browser may have filled in the form again
form.hidden = false;
