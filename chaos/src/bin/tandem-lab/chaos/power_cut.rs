//! An imitated power cut. A node's data is on an ext4 image. While changes are being acknowledged
//! the node is killed, and the image is copied without a sync, which drops the page cache above it.
//! The node then starts from the copy. With one node, no other can make up for what it has lost.

use std::path::Path;

use anyhow::ensure;
use tandem_lab::network::system;
use tandem_lab::{ControlPlane, Lab, Layout};
use tandem_proto::v1::admin_client::AdminClient;
use tandem_proto::v1::{ExportRequest, Route, SetRouteRequest};

const WRITERS: usize = 8;

fn mount(image: &Path, at: &Path) -> anyhow::Result<()> {
    system(&format!("mount -o loop {} {}", image.display(), at.display()))
}

/// Cuts the power `rounds` times. Fails if an acknowledged change is lost, and otherwise returns how many
/// there were.
pub(super) async fn run(lab: &Lab, rounds: u32) -> anyhow::Result<usize> {
    let mut plane = ControlPlane::init(lab, Layout(1, 0, false)).await?;
    plane.nodes[0].configure("snapshot_every = 200")?;
    let (data, image, copy) =
        (plane.nodes[0].dir.join("data"), lab.dir().join("disk"), lab.dir().join("copy"));
    std::fs::create_dir(&data)?;
    std::fs::File::create(&image)?.set_len(128 << 20)?;
    system(&format!("mkfs.ext4 -q {}", image.display()))?;
    mount(&image, &data)?;
    plane.start_all().await?;
    let ip = lab.host().ip;
    let cluster = format!(
        "name = \"a\"\nsite = \"dc1\"\nusername = \"u\"\npassword = \"p\"\nbrokers = [{{ amqp = \"amqp://{ip}\", management = \"http://{ip}\" }}]"
    );
    plane
        .ok(&[
            "apply",
            "-f",
            &lab.write(
                "lone.toml",
                format!("[[cluster]]\n{cluster}\n[[pair]]\nname = \"main\"\nclusters = [\"a\"]"),
            )?,
        ])
        .await?;

    let mut acknowledged = Vec::new();
    for round in 0..rounds {
        acknowledged.extend(write_until_killed(&mut plane, round).await?);
        std::fs::copy(&image, &copy)?;
        system(&format!("umount {}", data.display()))?;
        std::fs::rename(&copy, &image)?;
        mount(&image, &data)?;
        plane.start_all().await?;

        let connection = plane.connect(0).await?;
        let routes = AdminClient::new(connection)
            .export(ExportRequest {})
            .await?
            .into_inner()
            .fleet
            .unwrap_or_default()
            .routes;
        let stored: std::collections::BTreeSet<String> =
            routes.into_iter().map(|route| route.name).collect();
        let lost = acknowledged.iter().filter(|name| !stored.contains(*name)).count();
        ensure!(lost == 0, "round {round} lost {lost} acknowledged changes");
    }
    drop(plane);
    system(&format!("umount {}", data.display()))?;
    ensure!(!acknowledged.is_empty(), "no change was acknowledged");
    Ok(acknowledged.len())
}

async fn write_until_killed(plane: &mut ControlPlane, round: u32) -> anyhow::Result<Vec<String>> {
    let connection = plane.connect(0).await?;
    let writers = (0..WRITERS).map(async |writer| {
        let (mut admin, mut acknowledged) = (AdminClient::new(connection.clone()), Vec::new());
        loop {
            let route = Route {
                name: format!("{round}-{writer}-{}", acknowledged.len()),
                pairs: [("main".into(), 1)].into(),
                ..Route::default()
            };
            match admin
                .set_route(SetRouteRequest { route: Some(route.clone()), options: None })
                .await
            {
                Ok(_) => acknowledged.push(route.name),
                Err(_) => return acknowledged,
            }
        }
    });
    let process = plane.nodes[0].process()?;
    let cut = async {
        tokio::time::sleep(std::time::Duration::from_millis(rand::random_range(50..300))).await;
        process.kill();
    };
    Ok(tokio::join!(futures::future::join_all(writers), cut).0.concat())
}
