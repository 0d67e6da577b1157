// Keeps a page open in headless Chromium until its input ends. For each line of input it prints what the page
// shows, as one line of JSON. A line that is not empty names a file for a screenshot.

import { createInterface } from "node:readline";
import puppeteer from "puppeteer-core";

// The sandbox does not start as root, which is how containers run.
const browser = await puppeteer.launch({ executablePath: "/usr/bin/chromium", pipe: true, args: ["--no-sandbox"] });
const page = await browser.newPage();
/** @type {Record<"requests" | "errors", Set<string>>} */
const { requests, errors } = { requests: new Set(), errors: new Set() };
page.on("request", (request) => requests.add(request.url()));
page.on("pageerror", (error) => errors.add(String(error)));
page.on("console", (message) => errors.add(message.text()));
await page.setViewport({ width: 1280, height: 600 });
await page.goto(process.argv[2]);

for await (const path of createInterface({ input: process.stdin })) {
  if (path) await page.screenshot({ path, fullPage: true });
  const shown = await page.evaluate(() => ({
    text: document.body.innerText,
    tags: [...document.body.querySelectorAll("*")].map((element) => element.localName),
    charts: document.querySelectorAll("svg.good, svg.bad").length,
  }));
  console.log(JSON.stringify({ ...shown, requests: [...requests], errors: [...errors] }));
}
await browser.close();
