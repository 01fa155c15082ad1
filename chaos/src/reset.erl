begin
    {ok, User} = application:get_env(rabbit, default_user),
    {ok, Password} = application:get_env(rabbit, default_pass),
    {ok, Memory} = application:get_env(rabbit, vm_memory_high_watermark),
    {ok, Disk} = application:get_env(rabbit, disk_free_limit),
    ok = vm_memory_monitor:set_vm_memory_high_watermark(Memory),
    ok = rabbit_disk_monitor:set_disk_free_limit(Disk),

    %% Users go first, so that no link or shovel of another broker can connect again.
    [ok = rabbit_auth_backend_internal:delete_user(proplists:get_value(user, Other), User)
     || Other <- rabbit_auth_backend_internal:list_users()],
    %% A connection may end by itself meanwhile.
    [catch rabbit_networking:close_connection(Connection, "the test has ended")
     || Connection <- rabbit_networking:connections()],
    %% A shovel outlives its vhost, and would declare its queue in the next one.
    [rabbit_runtime_parameters:clear_component(<<"shovel">>, User)
     || lists:keymember(rabbitmq_shovel, 1, application:which_applications())],

    %% A vhost takes its queues, exchanges, policies, parameters and limits with it.
    %% On 4.2 that can fail part of the way, and is then repeated.
    Delete = fun(Vhost) ->
        rabbit_trace:enabled(Vhost) andalso rabbit_trace:stop(Vhost),
        rabbit_vhost:delete(Vhost, User)
    end,
    [catch Delete(Vhost) || _Attempt <- [1, 2, 3], Vhost <- rabbit_vhost:list_names()],
    [ok = Delete(Vhost) || Vhost <- rabbit_vhost:list_names()],
    [rabbit_runtime_parameters:clear_global(Name, User)
     || Parameter <- rabbit_runtime_parameters:list_global(),
        Name <- [proplists:get_value(name, Parameter)],
        not lists:member(Name, [cluster_name, internal_cluster_id, cluster_tags])],

    ok = rabbit_vhost:add(<<"/">>, <<"Default virtual host">>, [], User),
    ok = rabbit_auth_backend_internal:add_user(User, Password, User),
    ok = rabbit_auth_backend_internal:set_tags(User, [administrator], User),
    ok = rabbit_auth_backend_internal:set_permissions(User, <<"/">>, <<".*">>, <<".*">>, <<".*">>, User),
    rabbit_alarm:get_alarms()
end.
