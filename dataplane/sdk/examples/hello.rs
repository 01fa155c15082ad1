//! What `tandem key guide --app shop --topic sales --snippet sdk` prints.

use tandem_sdk::{Context, Message, Tandem};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let secret_key = std::env::var("TANDEM_SECRET_KEY")?;
    let tandem = Tandem::builder(Context::load("tandem.toml")?, "dc1", "shop")
        .key("tandem.key.c78ba0f47b45f2d43aadba8f", &secret_key)
        .start()?;

    let producer = tandem.producer("sales").await?;
    producer.send(Message::new("sales", "sales.q", "hello")).await?;
    println!("sent");

    let mut consumer = tandem.consumer("sales", "sales.q", 100).await?;
    if let Some(delivery) = consumer.next().await? {
        println!("got {}", String::from_utf8_lossy(&delivery.message.body));
        // Any other message goes back to the queue.
        if delivery.message.body == "hello" {
            delivery.ack();
        }
    }
    tandem.shutdown().await;
    Ok(())
}
