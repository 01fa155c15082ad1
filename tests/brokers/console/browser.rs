//! Debian's Chromium, driven as a user would.

use base64::Engine;
use serde_json::{Value, json};
use tandem_lab::{Lab, Process, eventually};

pub(super) struct Browser {
    http: reqwest::Client,
    /// The URL of its WebDriver session.
    session: String,
    _driver: Process,
}

impl Browser {
    pub(super) async fn start(lab: &Lab) -> Self {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut command = lab.host().command("chromedriver");
        command.arg(format!("--port={port}")).env("HOME", lab.dir()).env("TMPDIR", lab.dir());
        let mut driver = Process::spawn(command, &lab.dir().join("chromedriver.log")).unwrap();
        driver.wait_for_output("started successfully").await.unwrap();
        // With a pipe, the browser exits when its driver does. It can resolve no name, and so reaches only
        // loopback.
        let flags = "--headless --no-sandbox --disable-gpu --disable-dev-shm-usage --remote-debugging-pipe --no-proxy-server --disable-background-networking --window-size=1280,1000";
        let args: Vec<&str> = flags
            .split(' ')
            .chain(["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*"])
            .collect();
        let wanted = json!({ "acceptInsecureCerts": true, "goog:chromeOptions": { "args": args } });
        let mut this = Self {
            http: tandem_lab::http_client([]).unwrap(),
            session: format!("http://127.0.0.1:{port}/session"),
            _driver: driver,
        };
        let session =
            this.post("", json!({ "capabilities": { "alwaysMatch": wanted } })).await.unwrap();
        this.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        this
    }

    async fn post(&self, path: &str, body: Value) -> anyhow::Result<Value> {
        let mut answer: Value = self
            .http
            .post(format!("{}{path}", self.session))
            .json(&body)
            .send()
            .await?
            .json()
            .await?;
        anyhow::ensure!(answer["value"]["error"].is_null(), "{}", answer["value"]["message"]);
        Ok(answer["value"].take())
    }

    pub(super) async fn run(&self, script: &str) -> anyhow::Result<Value> {
        self.post("/execute/sync", json!({ "script": script, "args": [] })).await
    }

    pub(super) async fn reload(&self) {
        self.post("/refresh", json!({})).await.unwrap();
    }

    pub(super) async fn go_to(&self, url: &str) {
        self.post("/url", json!({ "url": url })).await.unwrap();
    }

    /// Waits until the page's text contains each of `parts`, and returns the text.
    pub(super) async fn wait_for_text(&self, parts: &[&str]) -> String {
        let has_all = async || {
            let text = self.run("return document.body.innerText").await?;
            let text = text.as_str().unwrap_or_default().to_owned();
            anyhow::ensure!(parts.iter().all(|part| text.contains(part)), "it has:\n{text}");
            Ok(text)
        };
        eventually(&format!("the page shows {parts:?}"), has_all).await.unwrap()
    }

    /// Waits for an element, and types into it. These tests use only the keyboard.
    async fn type_into(&self, css: &str, text: &str) {
        let attempt = async || {
            let found =
                self.post("/element", json!({ "using": "css selector", "value": css })).await?;
            let id = found.as_object().and_then(|found| found.values().next()?.as_str()).unwrap();
            self.post(&format!("/element/{id}/value"), json!({ "text": text })).await
        };
        eventually(css, attempt).await.unwrap();
    }

    pub(super) async fn press(&self, css: &str) {
        self.type_into(css, "\u{e007}").await;
    }

    pub(super) async fn fill(&self, form: &str, fields: &[(&str, &str)]) {
        for (name, value) in fields {
            self.type_into(&format!("{form} [name={name}]"), value).await;
        }
        self.press(&format!("{form} button:enabled")).await;
    }

    pub(super) async fn open(&self, path: &str, title: &str) {
        self.press(&format!("nav a[href='{path}']")).await;
        self.type_into(&format!("nav a[aria-current][href='{path}']"), "").await;
        self.wait_for_text(&[title]).await;
    }

    pub(super) async fn sign_in(&self, url: &str, token: &str) {
        self.go_to(url).await;
        self.fill("main form", &[("token", token)]).await;
        self.wait_for_text(&["Sign out"]).await;
    }

    /// Saves a screenshot in the folder that the variable `SCREENSHOTS` names, if it is set.
    pub(super) async fn screenshot(&self, name: &str) {
        if let Ok(folder) = std::env::var("SCREENSHOTS") {
            let answer: Value = self
                .http
                .get(format!("{}/screenshot", self.session))
                .send()
                .await
                .unwrap()
                .json()
                .await
                .unwrap();
            let png =
                base64::prelude::BASE64_STANDARD.decode(answer["value"].as_str().unwrap()).unwrap();
            std::fs::write(format!("{folder}/{name}.png"), png).unwrap();
        }
    }
}
