//! Sends an order and receives it: `orders CONTEXT SITE`, with RABBIT_USER and RABBIT_PASSWORD set.

use std::env::{args, var};

use tandem_sdk::{Context, Message, Tandem};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (context, site) = args().nth(1).zip(args().nth(2)).ok_or("usage: orders CONTEXT SITE")?;
    let tandem = Tandem::builder(Context::load(context)?, site, "shop")
        .login(&var("RABBIT_USER")?, &var("RABBIT_PASSWORD")?)
        .start()?;

    let producer = tandem.producer("orders").await?;
    producer.send(Message::new("", "orders.new", "two coffees")).await?;

    let mut consumer = tandem.consumer("orders", "orders.new", 100).await?;
    if let Some(delivery) = consumer.next().await? {
        println!("got {:?}", delivery.message.body);
        delivery.ack();
    }
    tandem.shutdown().await;
    Ok(())
}
