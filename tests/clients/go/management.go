package main

import (
	"fmt"
	neturl "net/url"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
)

// management makes the calls of Terraform's provider, which reads each object back as soon as it has written it.
func management() {
	address := must(neturl.Parse(url))
	password, _ := address.User.Password()
	api := must(rabbithole.NewClient("http://"+address.Host, address.User.Username(), password))
	name := prefix

	fmt.Println("version:", must(api.Overview()).RabbitMQVersion)
	must(api.PutVhost(name, rabbithole.VhostSettings{}))
	fmt.Println("vhost:", must(api.GetVhost(name)).Name == name, must(api.GetVhostLimits(name)))
	must(api.PutUser(name, rabbithole.UserSettings{Password: "pw", Tags: rabbithole.UserTags{"monitoring"}}))
	fmt.Println("user:", must(api.GetUser(name)).Tags)
	must(api.UpdatePermissionsIn(name, name, rabbithole.Permissions{Read: ".*"}))
	must(api.UpdatePermissionsIn("/", name, rabbithole.Permissions{Configure: "^a", Write: ".*", Read: ".*"}))
	fmt.Println("permissions:", must(api.GetPermissionsIn("/", name)).Configure)
	must(api.DeclareExchange("/", name, rabbithole.ExchangeSettings{Type: "topic", Durable: true}))
	fmt.Println("exchange:", must(api.GetExchange("/", name)).Type)
	must(api.DeclareQueue("/", name, rabbithole.QueueSettings{Type: "quorum", Durable: true}))
	fmt.Println("queue:", must(api.GetQueue("/", name)).Arguments)

	binding := rabbithole.BindingInfo{Source: name, Destination: name, DestinationType: "queue", RoutingKey: "a.#"}
	location := must(api.DeclareBinding("/", binding)).Header.Get("Location")
	bindings := must(api.ListQueueBindingsBetween("/", name, name))
	fmt.Println("binding:", location[len(name):], len(bindings), bindings[0].PropertiesKey)
	for _, length := range []int{5, 6} {
		definition := rabbithole.PolicyDefinition{"max-length": length}
		must(api.PutPolicy("/", name, rabbithole.Policy{Pattern: "^" + name, ApplyTo: "queues", Definition: definition}))
		fmt.Println("policy:", must(api.GetPolicy("/", name)).Definition)
	}
	page := must(api.PagedListQueuesWithParameters(neturl.Values{"page": {"1"}, "name": {name}}))
	fmt.Println("page:", page.PageCount, page.FilteredCount, len(page.Items))
	fmt.Println("lists:", len(must(api.ListQueues())) > 0, len(must(api.ListExchanges())) > 0, len(must(api.ListNodes())) > 0)
	must(api.ListConnections())
	must(api.ListConsumers())

	must(api.PurgeQueue("/", name))
	must(api.DeleteBinding("/", bindings[0]))
	fmt.Println("bindings left:", len(must(api.ListQueueBindingsBetween("/", name, name))))
	must(api.DeletePolicy("/", name))
	must(api.DeleteQueue("/", name))
	must(api.DeleteExchange("/", name))
	must(api.DeleteUser(name))
	must(api.DeleteVhost(name))
	_, err := api.GetQueue("/", name)
	fmt.Println("after its deletion:", err)
}
