// Runs one of cert-manager's two programs against the cluster in $KUBECONFIG: "controller" or "cainjector".
//
// cert-manager keeps its own commands in nested Go modules that the module proxy doesn't serve. The controllers
// themselves are in the main module, so this starts them, unchanged. It opens no port.
package main

import (
	"context"
	"log"
	"os"
	"time"

	certmanager "github.com/cert-manager/cert-manager/pkg/apis/certmanager/v1"
	"github.com/cert-manager/cert-manager/pkg/controller"
	"github.com/cert-manager/cert-manager/pkg/controller/cainjector"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	// Each import registers a controller or an issuer. Those that call other hosts, such as ACME, are left out.
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificaterequests/approver"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificaterequests/ca"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificaterequests/selfsigned"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificates/issuing"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificates/keymanager"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificates/readiness"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificates/requestmanager"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificates/revisionmanager"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificates/trigger"
	_ "github.com/cert-manager/cert-manager/pkg/controller/issuers"
	_ "github.com/cert-manager/cert-manager/pkg/issuer/ca"
	_ "github.com/cert-manager/cert-manager/pkg/issuer/selfsigned"
)

const workers = 5

func main() {
	programs := map[string]func(context.Context){"controller": runController, "cainjector": runInjector}
	if len(os.Args) != 2 || programs[os.Args[1]] == nil {
		log.Fatal("give one argument: controller or cainjector")
	}
	ctrl.SetLogger(klog.Background())
	programs[os.Args[1]](ctrl.SetupSignalHandler())
}

func runController(ctx context.Context) {
	options := controller.ContextOptions{Kubeconfig: os.Getenv("KUBECONFIG")}
	// cert-manager's own waits after a failed request.
	options.CertificateRequestMinimumBackoffDuration = time.Hour
	options.CertificateRequestMaximumBackoffDuration = 32 * time.Hour
	factory, err := controller.NewContextFactory(ctx, options)
	exitOn(err)
	for _, construct := range controller.Known() {
		loop, err := construct(factory)
		exitOn(err)
		go func() { exitOn(loop.Run(workers, ctx)) }()
	}
	shared, err := factory.Build()
	exitOn(err)
	shared.SharedInformerFactory.Start(ctx.Done())
	shared.KubeSharedInformerFactory.Start(ctx.Done())
	<-ctx.Done()
}

func runInjector(ctx context.Context) {
	exitOn(certmanager.AddToScheme(scheme.Scheme))
	config := ctrl.GetConfigOrDie()
	config.UserAgent = "cert-manager-cainjector" // it names the manager of the fields that it writes
	noMetrics := metrics.Options{BindAddress: "0"}
	manager, err := ctrl.NewManager(config, ctrl.Options{Metrics: noMetrics})
	exitOn(err)
	exitOn(cainjector.RegisterAllInjectors(ctx, manager, cainjector.SetupOptions{
		EnableCertificatesDataSource: true,
		EnabledReconcilersFor: map[string]bool{
			cainjector.MutatingWebhookConfigurationName:   true,
			cainjector.ValidatingWebhookConfigurationName: true,
		},
	}))
	exitOn(manager.Start(ctx))
}

func exitOn(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
