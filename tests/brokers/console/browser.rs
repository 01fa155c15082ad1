//! Debian's Chromium, driven as a user would.

use fantoccini::{Client, ClientBuilder, Locator};
use hyper_util::client::legacy::connect::HttpConnector;
use serde_json::json;
use tandem_lab::{Lab, Process, eventually};

pub(super) struct Browser {
    pub(super) page: Client,
    _driver: Process,
}

impl Browser {
    pub(super) async fn start(lab: &Lab) -> Self {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut command = lab.host().command("chromedriver");
        command.arg(format!("--port={port}")).env("HOME", lab.dir()).env("TMPDIR", lab.dir());
        let mut driver = Process::spawn(command, &lab.dir().join("chromedriver.log")).unwrap();
        driver.prints("started successfully").await.unwrap();
        // With a pipe it ends when its driver does. It can resolve no name, and so reaches loopback alone.
        let flags = "--headless --no-sandbox --disable-gpu --disable-dev-shm-usage --remote-debugging-pipe --no-proxy-server --disable-background-networking --window-size=1280,1000";
        let args: Vec<&str> = flags.split(' ').chain(["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*"]).collect();
        let wanted = json!({ "acceptInsecureCerts": true, "goog:chromeOptions": { "args": args } });
        let mut builder = ClientBuilder::new(HttpConnector::new());
        let page = builder.capabilities(wanted.as_object().unwrap().clone()).connect(&format!("http://127.0.0.1:{port}")).await;
        Self { page: page.unwrap(), _driver: driver }
    }

    /// Waits until the page has all of those.
    pub(super) async fn shows(&self, parts: &[&str]) -> String {
        let has_all = async || {
            let text = self.page.execute("return document.body.innerText", vec![]).await?;
            let text = text.as_str().unwrap_or_default().to_owned();
            anyhow::ensure!(parts.iter().all(|part| text.contains(part)), "it has:\n{text}");
            Ok(text)
        };
        eventually(&format!("the page shows {parts:?}"), has_all).await.unwrap()
    }

    async fn find(&self, css: &str) -> fantoccini::elements::Element {
        eventually(css, async || Ok(self.page.find(Locator::Css(css)).await?)).await.unwrap()
    }

    /// By the keyboard, as all else here.
    pub(super) async fn press(&self, css: &str) {
        self.find(css).await.send_keys("\u{e007}").await.unwrap();
    }

    pub(super) async fn fill(&self, form: &str, fields: &[(&str, &str)]) {
        for (name, value) in fields {
            self.find(&format!("{form} [name={name}]")).await.send_keys(value).await.unwrap();
        }
        self.press(&format!("{form} button")).await;
    }

    pub(super) async fn open(&self, path: &str, title: &str) {
        self.press(&format!("nav a[href='{path}']")).await;
        self.find(&format!("nav a[aria-current][href='{path}']")).await;
        self.shows(&[title]).await;
    }

    pub(super) async fn sign_in(&self, url: &str, token: &str) {
        self.page.goto(url).await.unwrap();
        self.fill("main form", &[("token", token)]).await;
        self.shows(&["Sign out"]).await;
    }

    /// Into the folder that SCREENSHOTS names, if it is set.
    pub(super) async fn photograph(&self, name: &str) {
        if let Ok(folder) = std::env::var("SCREENSHOTS") {
            std::fs::write(format!("{folder}/{name}.png"), self.page.screenshot().await.unwrap()).unwrap();
        }
    }
}
