//! Two threads, an endpoint each, and one question and its answer.

fn main() -> weft::Result<()> {
    let fabric = weft::Fabric::new()?;
    let mut server = fabric.endpoint()?;
    let address = server.address();
    let answering = std::thread::spawn(move || -> weft::Result<()> {
        let (question, bytes) = server.recv_bytes(weft::Selector::ANY)?;
        server.send(question.peer, question.tag, &bytes.to_ascii_uppercase())
    });

    let mut client = fabric.endpoint()?;
    let peer = client.connect(&address)?;
    let provider = client.peer(peer)?.provider.unwrap_or_default();
    client.send(peer, 7, b"hello")?;
    let mut answer = [0; 5];
    client.recv(7, &mut answer)?;
    assert_eq!(&answer, b"HELLO");
    println!("HELLO, over {provider}");
    answering.join().expect("the server does not panic")
}
